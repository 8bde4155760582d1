//! Unscaled attention with a learned bias for each distance, within an encoder, within a decoder, or from the one
//! to the other. It takes one sequence at a time, and keeps no scores.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::derived::gradients_of;
use super::dropout_mask::{Dropout, DropoutSite};
use super::linear::add_rows;
use super::{Compute, Graph, OpKind, Value};
use crate::data::Pack;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Each token of a source sees all of that source.
    Source,
    /// Each token of an answer sees the answer so far.
    Answer,
    /// Each token of an answer sees all of its source, with no bias.
    Across,
}

#[derive(Clone, Copy)]
pub(crate) struct RelativeAttention {
    pub reach: Reach,
    pub heads: i64,
    /// Beyond this distance, all have one bias.
    pub farthest: i64,
    pub dropout: DropoutSite,
}

/// Consecutive queries, with the rows of the keys that they see.
struct Span {
    queries: Range<usize>,
    keys: Tensor,
    /// `[queries, keys]`, into the table of biases. Its last row hides the future.
    buckets: Option<Tensor>,
    dropout: Option<Dropout>,
}

impl Graph<'_> {
    /// `biases` is `[buckets, heads]` in fp32.
    pub fn attend_relatively(
        &mut self,
        inputs: [&Value; 3],
        biases: &Value,
        how: RelativeAttention,
        pack: &Pack,
    ) -> Result<Value> {
        let (compute, inputs) = (self.compute, [inputs[0], inputs[1], inputs[2], biases]);
        let (spans, saved) = (
            self.spans(how, biases.tensor.size2()?.0, pack)?,
            inputs.map(|input| input.tensor.shallow_clone()),
        );
        let outputs = spans
            .iter()
            .map(|span| span.attend(compute, how, &span.own(&saved)?))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.record(OpKind::Attention, Tensor::f_cat(&outputs, 0)?, &inputs, move |gradient, _| {
            let zeros = |like: &Tensor| Tensor::f_zeros(like.size(), (Kind::Float, compute.device));
            let (mut grad_query, mut grad_key, mut grad_value, mut grad_biases) =
                (Vec::new(), zeros(&saved[1])?, zeros(&saved[2])?, zeros(&saved[3])?);
            for span in &spans {
                let mut own = gradients_of(span.own(&saved)?, &span.rows_of(gradient)?, |own| {
                    span.attend(compute, how, own)
                })?;
                add_rows(&mut grad_key, &span.keys, &fp32(&own[1])?)?;
                add_rows(&mut grad_value, &span.keys, &fp32(&own[2])?)?;
                let _ = grad_biases.f_add_(&own[3])?;
                grad_query.push(own.swap_remove(0));
            }
            Ok(vec![
                Tensor::f_cat(&grad_query, 0)?,
                compute.activation(&grad_key)?,
                compute.activation(&grad_value)?,
                grad_biases,
            ])
        }))
    }

    fn spans(&self, how: RelativeAttention, buckets: i64, pack: &Pack) -> Result<Vec<Span>> {
        let ends = pack
            .sources
            .iter()
            .scan(0, |end, source| Some(std::mem::replace(end, *end + source.len())..*end));
        let sources: Vec<_> = ends.collect();
        let rows = |source: &Range<usize>| (source.start as u32..source.end as u32).collect::<Vec<_>>();
        let parts: Vec<_> = match how.reach {
            Reach::Source => sources.iter().map(|source| (source.clone(), rows(source))).collect(),
            Reach::Answer => pack
                .segments
                .iter()
                .map(|own| (own.tokens.clone(), pack.keys[own.keys.clone()].into()))
                .collect(),
            Reach::Across => {
                pack.segments.iter().map(|own| (own.tokens.clone(), rows(&sources[own.root]))).collect()
            }
        };
        let span = |(queries, keys): (Range<usize>, Vec<u32>)| {
            let dropout = self.dropout_at(how.dropout, how.heads * keys.len() as i64)?;
            Ok(Span {
                buckets: (how.reach != Reach::Across)
                    .then(|| how.buckets(self.compute, buckets, queries.len() as i64, keys.len() as i64))
                    .transpose()?,
                dropout: dropout.map(|dropout| dropout.of_rows(queries.clone())).transpose()?,
                keys: self.compute.indices(keys)?,
                queries,
            })
        };
        parts.into_iter().map(span).collect()
    }
}

impl RelativeAttention {
    /// The queries are at the last of the keys' positions.
    fn buckets(self, compute: Compute, buckets: i64, queries: i64, keys: i64) -> Result<Tensor> {
        let bucket = |ahead: i64| match self.reach {
            Reach::Source => self.bucket(ahead.abs(), buckets / 2) + if ahead > 0 { buckets / 2 } else { 0 },
            _ if ahead > 0 => buckets,
            _ => self.bucket(-ahead, buckets),
        };
        // Each row is the one above it, moved on by one.
        let diagonals = compute.indices((1 - keys..queries).map(|ahead| bucket(ahead) as u32))?;
        Ok(diagonals.f_unfold(0, keys, 1)?.f_flip([0])?)
    }

    /// Half of the buckets are for one distance each, and the rest grow on a logarithmic scale.
    fn bucket(self, distance: i64, buckets: i64) -> i64 {
        let exact = buckets / 2;
        // In fp32, so that distances at a bucket's edge fall as they do in transformers.
        let share = (distance as f32 / exact as f32).ln() / (self.farthest as f64 / exact as f64).ln() as f32;
        if distance < exact {
            distance
        } else {
            (exact + (share * (buckets - exact) as f32) as i64).min(buckets - 1)
        }
    }
}

impl Span {
    fn rows_of(&self, all: &Tensor) -> Result<Tensor> {
        Ok(all.f_narrow(0, self.queries.start as i64, self.queries.len() as i64)?)
    }

    fn own(&self, [query, key, value, biases]: &[Tensor; 4]) -> Result<[Tensor; 4]> {
        Ok([
            self.rows_of(query)?,
            key.f_index_select(0, &self.keys)?,
            value.f_index_select(0, &self.keys)?,
            biases.shallow_clone(),
        ])
    }

    fn attend(
        &self,
        compute: Compute,
        how: RelativeAttention,
        [query, key, value, biases]: &[Tensor; 4],
    ) -> Result<Tensor> {
        let by_head = |flat: &Tensor| {
            Ok::<_, crate::Error>(compute.operand(flat)?.f_unflatten(1, [how.heads, -1])?.f_transpose(0, 1)?)
        };
        let bias = match &self.buckets {
            Some(buckets) => {
                let table = biases.f_pad([0, 0, 0, 1], "constant", f64::NEG_INFINITY)?;
                Tensor::f_embedding(&table, buckets, -1, false, false)?.f_permute([2, 0, 1])?
            }
            // No bias, in a form that has a gradient.
            None => biases.f_narrow(0, 0, 0)?.f_sum(None)?,
        };
        let mut weights =
            fp32(&by_head(query)?.f_bmm(&by_head(key)?.f_mt()?)?)?.f_add(&bias)?.f_softmax(2, None)?;
        if let Some(dropout) = &self.dropout {
            let by_query = dropout.apply(&weights.f_permute([1, 2, 0])?.f_flatten(1, 2)?)?;
            weights = by_query.f_unflatten(1, [-1, how.heads])?.f_permute([2, 0, 1])?;
        }
        compute.activation(
            &compute.operand(&weights)?.f_bmm(&by_head(value)?)?.f_transpose(0, 1)?.f_flatten(1, 2)?,
        )
    }
}
