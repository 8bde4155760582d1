//! T5's attention, which is unscaled and has a learned bias for each relative position.
//!
//! It serves the encoder's self-attention, the decoder's, and cross-attention. It processes one sequence at a
//! time, and recomputes the scores in the backward pass.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::dropout_mask::{DropoutMask, DropoutSite};
use crate::ops::linear::embedding::add_rows;
use crate::ops::tape::derived::gradients_of;
use crate::ops::{Compute, Graph, OpKind, Value};
use crate::pack::{Pack, Upload, index_tensor};

/// The three kinds of attention in an encoder-decoder.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttentionKind {
    /// Each encoder token attends to its whole source sequence.
    Encoder,
    /// Each token of a completion attends to the completion so far.
    Decoder,
    /// Each token of a completion attends to its whole source sequence, with no position bias.
    Cross,
}

/// The settings of one T5 attention layer.
#[derive(Clone, Copy)]
pub(crate) struct RelativeAttention {
    pub kind: AttentionKind,
    pub heads: i64,
    /// All distances beyond this one share a bucket.
    pub max_distance: i64,
    pub dropout: DropoutSite,
}

/// A run of consecutive queries, with the rows of the keys that they attend to.
struct AttentionSpan {
    queries: Range<usize>,
    keys: Tensor,
    /// The `[queries, keys]` indices into the bias table. One index past the table's end masks a future key.
    buckets: Option<Tensor>,
    dropout: Option<DropoutMask>,
}

impl Graph<'_> {
    /// Computes T5 attention from the query, the key and the value. `biases` is the `[buckets, heads]` table in
    /// fp32.
    pub fn relative_attention(
        &mut self,
        [query, key, value]: [&Value; 3],
        biases: &Value,
        settings: RelativeAttention,
        pack: &Pack,
    ) -> Result<Value> {
        let compute = self.compute;
        let inputs = [query, key, value, biases];
        let spans = self.spans(settings, biases.tensor.size2()?.0, pack)?;
        let saved = inputs.map(|input| input.tensor.shallow_clone());
        let outputs = spans
            .iter()
            .map(|span| span.attend(compute, settings, &span.select_inputs(&saved)?))
            .collect::<Result<Vec<_>>>()?;

        Ok(self.record(OpKind::Attention, Tensor::f_cat(&outputs, 0)?, &inputs, move |gradient, _| {
            let zeros = |like: &Tensor| Tensor::f_zeros(like.size(), (Kind::Float, compute.device));
            let [_, key, value, biases] = &saved;
            let mut grad_query = Vec::new();
            let mut grad_key = zeros(key)?;
            let mut grad_value = zeros(value)?;
            let mut grad_biases = zeros(biases)?;

            for span in &spans {
                let attend = |inputs: &_| span.attend(compute, settings, inputs);
                let [span_grad_query, span_grad_key, span_grad_value, span_grad_biases] =
                    gradients_of(span.select_inputs(&saved)?, &span.rows_of(gradient)?, attend)?;
                add_rows(&mut grad_key, &span.keys, &fp32(&span_grad_key)?)?;
                add_rows(&mut grad_value, &span.keys, &fp32(&span_grad_value)?)?;
                let _ = grad_biases.f_add_(&span_grad_biases)?;
                grad_query.push(span_grad_query);
            }
            Ok(vec![
                Tensor::f_cat(&grad_query, 0)?,
                compute.activation(&grad_key)?,
                compute.activation(&grad_value)?,
                grad_biases,
            ])
        }))
    }

    fn spans(&self, settings: RelativeAttention, buckets: i64, pack: &Pack) -> Result<Vec<AttentionSpan>> {
        let lists = self.uploaded(settings.upload(buckets, pack))?;
        let mut spans = Vec::new();
        for ((queries, _), [keys, diagonals]) in
            settings.queries_and_keys(pack).into_iter().zip(lists.as_chunks().0)
        {
            let key_count = keys.size1()?;
            let dropout = self.dropout_at(settings.dropout, settings.heads * key_count)?;
            // Each row of buckets is the one above it shifted by one, so the matrix is a sliding view of its diagonals.
            let buckets = match settings.kind {
                AttentionKind::Cross => None,
                _ => Some(diagonals.f_unfold(0, key_count, 1)?.f_flip([0])?),
            };
            let dropout = dropout.map(|dropout| dropout.narrow_rows(queries.clone())).transpose()?;
            spans.push(AttentionSpan { queries, keys: keys.shallow_clone(), buckets, dropout });
        }
        Ok(spans)
    }
}

impl RelativeAttention {
    /// Returns the upload of two lists for each span: the rows of its keys, and the diagonals of its matrix of buckets.
    pub fn upload(self, buckets: i64, pack: &Pack) -> Upload<'_> {
        Upload::new("the spans of relative attention", self.kind as u8, move || {
            let mut tensors = Vec::new();
            for (queries, keys) in self.queries_and_keys(pack) {
                let diagonals = self.bucket_diagonals(buckets, queries.len() as i64, keys.len() as i64);
                tensors.extend([index_tensor(keys)?, index_tensor(diagonals)?]);
            }
            Ok(tensors)
        })
    }

    /// Splits the pack into spans: one for each source in the encoder, and one for each segment in the decoder.
    fn queries_and_keys(self, pack: &Pack) -> Vec<(Range<usize>, Vec<u32>)> {
        let mut sources = Vec::new();
        let mut start = 0;
        for source in &pack.sources {
            sources.push(start..start + source.len());
            start += source.len();
        }

        let rows = |source: &Range<usize>| (source.start as u32..source.end as u32).collect::<Vec<_>>();
        match self.kind {
            AttentionKind::Encoder => sources.iter().map(|source| (source.clone(), rows(source))).collect(),
            AttentionKind::Decoder => pack
                .segments
                .iter()
                .map(|segment| (segment.tokens.clone(), pack.keys[segment.keys.clone()].into()))
                .collect(),
            AttentionKind::Cross => pack
                .segments
                .iter()
                .map(|segment| (segment.tokens.clone(), rows(&sources[segment.root])))
                .collect(),
        }
    }

    /// Returns the diagonals of the `[queries, keys]` matrix of bucket indices, where the queries are at the last of the keys'
    /// positions.
    fn bucket_diagonals(self, buckets: i64, queries: i64, keys: i64) -> Vec<u32> {
        let bucket = |ahead: i64| match self.kind {
            AttentionKind::Encoder => {
                self.bucket(ahead.abs(), buckets / 2) + if ahead > 0 { buckets / 2 } else { 0 }
            }
            _ if ahead > 0 => buckets,
            _ => self.bucket(-ahead, buckets),
        };
        (1 - keys..queries).map(|ahead| bucket(ahead) as u32).collect()
    }

    /// Returns the bucket of a distance. Half of the buckets hold one distance each, and the rest grow
    /// logarithmically.
    fn bucket(self, distance: i64, buckets: i64) -> i64 {
        let exact = buckets / 2;
        // This is computed in fp32, so that distances at a bucket's edge fall as they do in transformers.
        let share =
            (distance as f32 / exact as f32).ln() / (self.max_distance as f64 / exact as f64).ln() as f32;
        if distance < exact {
            distance
        } else {
            (exact + (share * (buckets - exact) as f32) as i64).min(buckets - 1)
        }
    }
}

impl AttentionSpan {
    fn rows_of(&self, all: &Tensor) -> Result<Tensor> {
        Ok(all.f_narrow(0, self.queries.start as i64, self.queries.len() as i64)?)
    }

    /// Selects this span's queries, keys and values from those of the whole pack.
    fn select_inputs(&self, [query, key, value, biases]: &[Tensor; 4]) -> Result<[Tensor; 4]> {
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
        settings: RelativeAttention,
        [query, key, value, biases]: &[Tensor; 4],
    ) -> Result<Tensor> {
        let by_head = |flat: &Tensor| {
            Ok::<_, crate::Error>(
                compute.operand(flat)?.f_unflatten(1, [settings.heads, -1])?.f_transpose(0, 1)?,
            )
        };
        let bias = match &self.buckets {
            Some(buckets) => {
                let table = biases.f_pad([0, 0, 0, 1], "constant", f64::NEG_INFINITY)?;
                Tensor::f_embedding(&table, buckets, -1, false, false)?.f_permute([2, 0, 1])?
            }
            // Cross-attention has no bias. An empty sum is a zero that autograd can still differentiate.
            None => biases.f_narrow(0, 0, 0)?.f_sum(None)?,
        };

        let mut probs =
            fp32(&by_head(query)?.f_bmm(&by_head(key)?.f_mt()?)?)?.f_add(&bias)?.f_softmax(2, None)?;
        if let Some(dropout) = &self.dropout {
            let by_query = dropout.apply(&probs.f_permute([1, 2, 0])?.f_flatten(1, 2)?)?;
            probs = by_query.f_unflatten(1, [-1, settings.heads])?.f_permute([2, 0, 1])?;
        }
        compute.activation(
            &compute.operand(&probs)?.f_bmm(&by_head(value)?)?.f_transpose(0, 1)?.f_flatten(1, 2)?,
        )
    }
}
