//! The portable definition of the delta rule, in fp32: its chunked form, and its decoding step.
//!
//! A chunk starts from its parent's final state, so autograd gives a parent the sum of its children's state gradients.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::trie_chunks::TrieChunks;
use crate::error::Result;
use crate::ops::cache::recurrent::{After, Lineage, SavedStates};
use crate::ops::device::compute::fp32;
use crate::ops::{Compute, DeltaHeads};
use crate::pack::{Pack, Upload, index_tensor};

pub(in crate::ops) const TOKENS_IN_A_CHUNK: usize = 64;
/// A decay below `exp` of this counts as zero. It is far below fp32's precision, and would lead to slow denormal numbers.
const LEAST_LOG_DECAY: f64 = -40.0;

/// The delta rule over one pack.
pub(super) struct ChunkedRule {
    compute: Compute,
    heads: DeltaHeads,
    chunks: TrieChunks,
    /// The states that each level selects.
    selections: Vec<Selection>,
    /// The tensors of `chunks_upload`.
    indices: Rc<[Tensor]>,
}

/// The indices of the states that one level of chunks needs.
struct Selection {
    /// Each chunk's initial state, among those after the level before.
    initial: Vec<u32>,
    /// The states after this level that later packs continue from, and their tokens' keys.
    kept: Vec<u32>,
    kept_keys: Vec<u32>,
}

/// `chunks_upload` has the token at each place of each chunk, of shape `[chunks, longest chunk]`. A padding place has the
/// row after the last.
const PADDED_TOKENS: usize = 0;
/// Then it has the place of each token in that flattened tensor, and then `initial` and `kept` of each `Selection`.
const TOKEN_PLACES: usize = 1;
const SELECTIONS: usize = 2;

/// All that chunks can compute without their initial states. Each tensor's first dimensions are `[chunks, value heads]`.
struct ChunkTerms {
    /// A chunk with the initial state `S` writes the values `U = values - erasing_keys @ S`.
    values: Tensor,
    erasing_keys: Option<Tensor>,
    /// Its output is `queries @ S + scores @ U`.
    queries: Tensor,
    scores: Tensor,
    /// Its final state is `decay * S + keys.T @ U`.
    decay: Tensor,
    keys: Tensor,
}

fn chunks_of(pack: &Pack) -> (TrieChunks, Vec<Selection>) {
    let lineage = Lineage::new(pack);
    let chunks = TrieChunks::new(&lineage, TOKENS_IN_A_CHUNK);
    // Returns the number of levels after which a point has its state, and the state's index among those of that level.
    let place_of = |after| match after {
        After::Saved(index) => (0, index as u32),
        After::Nothing => (0, lineage.saved_states as u32),
        After::Token(token) => (chunks.places[token].0 + 1, chunks.places[token].1 as u32),
    };
    let mut selections = Vec::new();
    for (index, level) in chunks.levels.iter().enumerate() {
        let continued = lineage.continued.iter().filter(|&&(_, after)| place_of(after).0 == index + 1);
        let (kept_keys, kept) = continued.map(|&(key, after)| (key, place_of(after).1)).unzip();
        let initial = level.iter().map(|chunk| place_of(chunk.start).1).collect();
        selections.push(Selection { initial, kept, kept_keys });
    }
    (chunks, selections)
}

pub(super) fn chunks_upload(pack: &Pack) -> Upload<'_> {
    Upload::new("the delta rule's chunks", (), || {
        let (chunks, selections) = chunks_of(pack);
        let tokens = chunks.places.len();
        let longest = chunks.iter().map(|chunk| chunk.tokens.len()).max().unwrap_or(1);
        let mut padded_tokens = Vec::new();
        let mut token_places = vec![0; tokens];
        for chunk in chunks.iter() {
            for token in chunk.tokens.clone() {
                token_places[token] = padded_tokens.len() as u32;
                padded_tokens.push(token as u32);
            }
            padded_tokens.resize(padded_tokens.len().next_multiple_of(longest), tokens as u32);
        }
        let mut tensors =
            vec![index_tensor(padded_tokens)?.f_view([-1, longest as i64])?, index_tensor(token_places)?];
        for Selection { initial, kept, .. } in selections {
            tensors.extend([index_tensor(initial)?, index_tensor(kept)?]);
        }
        Ok(tensors)
    })
}

impl ChunkedRule {
    pub fn new(compute: Compute, heads: DeltaHeads, pack: &Pack, indices: Rc<[Tensor]>) -> Self {
        let (chunks, selections) = chunks_of(pack);
        Self { compute, heads, chunks, selections, indices }
    }

    /// Returns the output, and the states that later packs continue from.
    pub fn run(&self, inputs: &[Tensor; 3], saved: &SavedStates) -> Result<(Tensor, SavedStates)> {
        let DeltaHeads { value, key_head_dim, value_head_dim, .. } = self.heads;
        let mut states =
            Tensor::f_zeros([1, value, key_head_dim, value_head_dim], (Kind::Float, self.compute.device))?;
        if let Some(values) = &saved.values {
            states = Tensor::f_cat(&[values, &states], 0)?;
        }
        let mut keys = Vec::new();
        let mut kept = Vec::new();
        let mut outputs = Vec::new();
        let levels = self.selections.iter().zip(self.indices[SELECTIONS..].as_chunks().0);
        for ((selection, [initial_rows, kept_rows]), terms) in
            levels.zip(self.terms(inputs)?.by_level(&self.chunks)?)
        {
            let initial = self.select(&states, &selection.initial, initial_rows)?;
            let written = match &terms.erasing_keys {
                Some(keys) => terms.values.f_sub(&keys.f_matmul(&initial)?)?,
                None => terms.values,
            };
            outputs.push(terms.queries.f_matmul(&initial)?.f_add(&terms.scores.f_matmul(&written)?)?);
            states = terms.keys.f_mt()?.f_matmul(&written)?.f_addcmul(&initial, &terms.decay)?;
            if !selection.kept.is_empty() {
                keys.extend(&selection.kept_keys);
                kept.push(self.select(&states, &selection.kept, kept_rows)?);
            }
        }

        let padded = self.compute.activation(&Tensor::f_cat(&outputs, 0)?)?.f_transpose(1, 2)?;
        let output =
            padded.f_reshape([-1, value * value_head_dim])?.f_index_select(0, &self.indices[TOKEN_PLACES])?;
        let values = (!kept.is_empty()).then(|| Tensor::f_cat(&kept, 0)).transpose()?;
        Ok((output, SavedStates { keys, values }))
    }

    /// `rows` holds `indices` on the device.
    fn select(&self, states: &Tensor, indices: &[u32], rows: &Tensor) -> Result<Tensor> {
        if indices.iter().copied().eq(0..states.size()[0] as u32) {
            return Ok(states.shallow_clone());
        }
        self.compute.gather_rows(states, rows)
    }

    fn terms(&self, [projected, log_decay, beta]: &[Tensor; 3]) -> Result<ChunkTerms> {
        let heads = self.heads;
        let [queries, keys, values] = split_by_head(heads, &self.padded(projected)?)?;
        let beta = by_head(&self.padded(beta)?, heads.value)?;
        // This is the log of the decay from the chunk's start to each token.
        let log_decay = by_head(&self.padded(log_decay)?, heads.value)?.f_cumsum(2, None)?;

        let side = self.indices[PADDED_TOKENS].size2()?.1;
        let options = (Kind::Float, self.compute.device);
        let future = Tensor::f_full([side, side], f64::NEG_INFINITY, options)?.f_triu(1)?;
        let between = decay(&log_decay.f_sub(&log_decay.f_mt()?)?.f_add(&future)?)?;
        let from_start = decay(&log_decay)?;
        let last = log_decay.f_narrow(2, side - 1, 1)?;

        let scores = for_each_value_head(heads, &queries.f_matmul(&keys.f_mt()?)?)?.f_mul(&between)?;
        let repeated_keys = for_each_value_head(heads, &keys)?;
        let (values, erasing_keys) = if heads.erases {
            // Each token's correction depends on those before it, which is a triangular system. The decays factor out of it.
            let system = for_each_value_head(heads, &keys.f_matmul(&keys.f_mt()?)?)?.f_mul(&beta)?;
            let inverse =
                system.f_linalg_solve_triangular(&Tensor::f_eye(side, options)?, false, true, true)?;
            let mixing = inverse.f_mul(&beta.f_mt()?)?;
            (
                mixing.f_mul(&between)?.f_matmul(&values)?,
                Some(mixing.f_mul(&from_start)?.f_matmul(&repeated_keys)?),
            )
        } else {
            (values.f_mul(&beta)?, None)
        };
        Ok(ChunkTerms {
            values,
            erasing_keys,
            queries: for_each_value_head(heads, &queries)?.f_mul(&from_start)?,
            scores,
            decay: decay(&last)?,
            keys: repeated_keys.f_mul(&decay(&last.f_sub(&log_decay)?)?)?,
        })
    }

    /// Rearranges `[tokens, width]` as `[chunks, longest chunk, width]`. The zeros of the padding leave a state as it is.
    fn padded(&self, input: &Tensor) -> Result<Tensor> {
        let rows = input
            .f_constant_pad_nd([0, 0, 0, 1])?
            .f_index_select(0, &self.indices[PADDED_TOKENS].f_view([-1])?)?;
        Ok(rows.f_unflatten(0, self.indices[PADDED_TOKENS].size())?)
    }
}

impl ChunkTerms {
    fn by_level(self, chunks: &TrieChunks) -> Result<Vec<Self>> {
        let sizes: Vec<_> = chunks.levels.iter().map(|level| level.len() as i64).collect();
        // The backward of one split is one concatenation, where that of each slice would fill a whole tensor.
        let split = |whole: Tensor| whole.f_split_with_sizes(&sizes, 0);
        let [values, queries] = [split(self.values)?, split(self.queries)?];
        let erasing_keys = self.erasing_keys.map(split).transpose()?;
        let [scores, decay, keys] = [split(self.scores)?, split(self.decay)?, split(self.keys)?];
        let of_level = |level: usize| Self {
            values: values[level].shallow_clone(),
            erasing_keys: erasing_keys.as_ref().map(|keys| keys[level].shallow_clone()),
            queries: queries[level].shallow_clone(),
            scores: scores[level].shallow_clone(),
            decay: decay[level].shallow_clone(),
            keys: keys[level].shallow_clone(),
        };
        Ok((0..sizes.len()).map(of_level).collect())
    }
}

/// Applies the rule to one new token of each sequence, and updates in place the `states` of those that advance.
pub(super) fn decode(
    heads: DeltaHeads,
    [projected, log_decay, beta]: &[Tensor; 3],
    advances: &Tensor,
    mut states: Tensor,
) -> Result<Tensor> {
    let [queries, keys, mut written] = split_by_head(heads, &projected.f_unsqueeze(1)?)?;
    let keys = for_each_value_head(heads, &keys)?;
    // With `g` and `beta` at zero, a row leaves its state as it is.
    let of_value_heads = |gate: &Tensor| by_head(&gate.f_mul(advances)?.f_unsqueeze(1)?, heads.value);

    let _ = states.f_mul_(&decay(&of_value_heads(log_decay)?)?)?;
    if heads.erases {
        written = written.f_sub(&keys.f_matmul(&states)?)?;
    }
    let _ = states.f_addcmul_(&keys.f_mt()?, &written.f_mul(&of_value_heads(beta)?)?)?;
    Ok(for_each_value_head(heads, &queries)?.f_matmul(&states)?.f_flatten(1, 3)?)
}

/// Returns the queries, keys and values as `by_head` lays them out, and normalised if the rule asks for that.
fn split_by_head(heads: DeltaHeads, projected: &Tensor) -> Result<[Tensor; 3]> {
    let [queries, keys, values] = heads.split(projected)?;
    let [mut queries, mut keys] = [by_head(&queries, heads.key)?, by_head(&keys, heads.key)?];
    if heads.erases {
        queries = normalized(&queries)?.f_div_scalar((heads.key_head_dim as f64).sqrt())?;
        keys = normalized(&keys)?;
    }
    Ok([queries, keys, by_head(&values, heads.value)?])
}

/// Repeats the key heads in the second dimension for the value heads that share them.
fn for_each_value_head(heads: DeltaHeads, of_key_heads: &Tensor) -> Result<Tensor> {
    let repeated = of_key_heads.f_unsqueeze(2)?.f_expand([-1, -1, heads.value / heads.key, -1, -1], false)?;
    Ok(repeated.f_flatten(1, 2)?)
}

/// Rearranges `[chunks, tokens, heads * width]` as `[chunks, heads, tokens, width]` in fp32.
fn by_head(input: &Tensor, heads: i64) -> Result<Tensor> {
    fp32(&input.f_unflatten(2, [heads, -1])?.f_transpose(1, 2)?.f_contiguous()?)
}

fn normalized(input: &Tensor) -> Result<Tensor> {
    let squares = input.f_square()?.f_sum_dim_intlist(-1, true, None)?;
    Ok(input.f_mul(&squares.f_add_scalar(DeltaHeads::EPSILON)?.f_rsqrt()?)?)
}

fn decay(log_decay: &Tensor) -> Result<Tensor> {
    Ok(log_decay.f_masked_fill(&log_decay.f_lt(LEAST_LOG_DECAY)?, f64::NEG_INFINITY)?.f_exp()?)
}
