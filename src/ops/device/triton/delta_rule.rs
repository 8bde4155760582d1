//! Launches the chunked delta rule. `kernels/delta_rule.py` has the formulas, and the meaning of each tensor.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::Parameter::{self, Int, Strided};
use super::{TritonKernels, VECTOR, tensors};
use crate::error::Result;
use crate::ops::DeltaHeads;

/// These three are constants of the kernels too.
const CHUNK: i64 = 64;
const WIDEST_KEY: i64 = 128;
const RUN_COLUMNS: usize = 32;

/// The rule over one pack. A run is a stretch of consecutive tokens from whose middle no other continues.
pub(in crate::ops) struct ChunkKernels {
    pub kernels: TritonKernels,
    pub heads: DeltaHeads,
    /// The contiguous matrix of queries, keys and values.
    pub projected: Tensor,
    /// The first token and the end of each chunk. A run's chunks are consecutive.
    pub chunks: Tensor,
    /// Eight numbers for each run: its first token, its end, its first chunk, the slots of its initial and its final state, the slot
    /// of its initial state's gradient, and the range of those of its children. A slot of -1 is none.
    pub runs: Tensor,
    /// The runs at each depth of the trie, which are independent of each other.
    pub levels: Vec<Range<usize>>,
    pub state_slots: i64,
    pub gradient_slots: i64,
}

/// The tensors that the chunked delta rule saves for its backward pass. The chunks' states are several times as large, so the
/// backward pass computes those again.
pub(in crate::ops) struct ChunkFactors {
    factors: Tensor,
    inverses: Tensor,
}

impl TritonKernels {
    pub(in crate::ops) fn has_chunked_rule(heads: DeltaHeads) -> bool {
        heads.key_head_dim % VECTOR == 0
            && heads.value_head_dim % VECTOR == 0
            && heads.key_head_dim <= WIDEST_KEY
    }
}

impl ChunkKernels {
    /// Returns the output, the states in their slots, and what `backward` needs. `saved` states fill the first slots.
    pub fn forward(
        &self,
        log_decays: &Tensor,
        betas: &Tensor,
        saved: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor, ChunkFactors)> {
        let [query, key, _] = &self.heads.split(&self.projected)?;
        let factors = self.by_token(4, Kind::Float)?;
        let inverses = self.by_token(if self.heads.erases { CHUNK } else { 0 }, Kind::BFloat16)?;
        let (log_decays, betas) = (log_decays.f_contiguous()?, betas.f_contiguous()?);
        let [row_vectors, key_vectors, _, group] = self.sizes();
        let arguments = [
            &[("query", Strided(query)), ("key", Strided(key))][..],
            &tensors([
                ("log_decays", &log_decays),
                ("betas", &betas),
                ("chunks", &self.chunks),
                ("factors", &factors),
                ("inverses", &inverses),
            ]),
            &[row_vectors, key_vectors, group, ("erases", Int(self.heads.erases.into()))],
        ];
        // SAFETY: the chunks are ranges of the tokens, for each of which every tensor has a row.
        unsafe {
            self.kernels.launch("chunk_factors", self.each_chunk(self.heads.value), &arguments.concat())
        }?;

        let kept = ChunkFactors { factors, inverses };
        let [written, states, run_states] = self.states(&kept, saved)?;
        Ok((self.outputs("chunk_outputs_forward", &kept, &written, &states)?, run_states, kept))
    }

    /// Returns the gradients of the queries, keys and values side by side, of the logs of the decays, and of the betas.
    pub fn backward(&self, kept: &ChunkFactors, grad_output: &Tensor) -> Result<Vec<Tensor>> {
        let heads = self.heads;
        let [query, key, value] = &heads.split(&self.projected)?;
        let grad_output = grad_output.f_contiguous()?;
        let [written, states, _] = self.states(kept, None)?;
        let [grad_solved, grad_states] = self.state_gradients(kept, &grad_output, &states)?;

        let gradients = vec![
            self.projected.f_empty_like()?,
            self.by_token(1, Kind::Float)?,
            self.by_token(1, Kind::Float)?,
        ];
        let [grad_query, grad_key, grad_value] = &heads.split(&gradients[0])?;
        let grad_products = self.by_token(2 * CHUNK, Kind::BFloat16)?;
        let shared = tensors([
            ("factors", &kept.factors),
            ("written", &written),
            ("states", &states),
            ("grad_output", &grad_output),
            ("grad_solved", &grad_solved),
            ("grad_states", &grad_states),
        ]);
        let of_values = [
            &[("query", Strided(query)), ("key", Strided(key)), ("value", Strided(value))][..],
            &shared,
            &[("chunks", Parameter::Tensor(&self.chunks)), ("grad_value", Strided(grad_value))],
            &tensors([
                ("grad_products", &grad_products),
                ("grad_log_decays", &gradients[1]),
                ("grad_betas", &gradients[2]),
            ]),
            &self.sizes(),
        ];
        let of_keys = [
            &[("query", Strided(query)), ("key", Strided(key))][..],
            &shared,
            &tensors([("grad_products", &grad_products), ("chunks", &self.chunks)]),
            &[("grad_query", Strided(grad_query)), ("grad_key", Strided(grad_key))],
            &self.sizes(),
        ];
        // SAFETY: the shapes are those of the forward pass, and each gradient is laid out as its input is.
        unsafe {
            self.kernels.launch(
                &self.variant("chunk_value_gradients"),
                self.each_chunk(heads.value),
                &of_values.concat(),
            )?;
            self.kernels.launch(
                &self.variant("chunk_key_gradients"),
                self.each_chunk(heads.key),
                &of_keys.concat(),
            )?;
        }
        Ok(gradients)
    }

    /// Returns the written values, each chunk's initial state, and the states in their slots.
    fn states(&self, kept: &ChunkFactors, saved: Option<&Tensor>) -> Result<[Tensor; 3]> {
        let [_, key, value] = &self.heads.split(&self.projected)?;
        let written = self.by_token(self.heads.value_head_dim, Kind::BFloat16)?;
        let states = self.empty_states(self.chunks.size()[0], Kind::BFloat16)?;
        let run_states = self.empty_states(self.state_slots, Kind::Float)?;
        if let Some(saved) = saved {
            run_states.f_narrow(0, 0, saved.size()[0])?.f_copy_(saved)?;
        }
        let arguments = [
            &[("key", Strided(key)), ("value", Strided(value))][..],
            &tensors([
                ("factors", &kept.factors),
                ("inverses", &kept.inverses),
                ("runs", &self.runs),
                ("written", &written),
                ("states", &states),
                ("run_states", &run_states),
            ]),
        ];
        self.along_runs("chunk_states", self.levels.iter(), &arguments.concat())?;
        Ok([written, states, run_states])
    }

    /// Returns the gradients of `(I + A) U` and of each chunk's final state.
    fn state_gradients(
        &self,
        kept: &ChunkFactors,
        grad_output: &Tensor,
        states: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let [query, key, _] = &self.heads.split(&self.projected)?;
        let grad_written = self.outputs("chunk_outputs_backward", kept, grad_output, states)?;
        let (grad_solved, grad_states) = (grad_written.f_empty_like()?, states.f_empty_like()?);
        let grad_run_states = self.empty_states(self.gradient_slots, Kind::Float)?;
        let arguments = [
            &[("query", Strided(query)), ("key", Strided(key))][..],
            &tensors([
                ("factors", &kept.factors),
                ("inverses", &kept.inverses),
                ("grad_output", grad_output),
                ("grad_written", &grad_written),
                ("runs", &self.runs),
                ("grad_solved", &grad_solved),
                ("grad_states", &grad_states),
                ("grad_run_states", &grad_run_states),
            ]),
        ];
        self.along_runs("chunk_states_backward", self.levels.iter().rev(), &arguments.concat())?;
        Ok([grad_solved, grad_states])
    }

    fn outputs(&self, kernel: &str, kept: &ChunkFactors, rows: &Tensor, states: &Tensor) -> Result<Tensor> {
        let [query, key, _] = &self.heads.split(&self.projected)?;
        let output = rows.f_empty_like()?;
        let arguments = [
            &[("query", Strided(query)), ("key", Strided(key))][..],
            &tensors([
                ("rows", rows),
                ("factors", &kept.factors),
                ("states", states),
                ("chunks", &self.chunks),
                ("output", &output),
            ]),
            &self.sizes(),
        ];
        // SAFETY: there is a state for each chunk, and every other tensor has a row for each token.
        unsafe { self.kernels.launch(kernel, self.each_chunk(self.heads.value), &arguments.concat()) }?;
        Ok(output)
    }

    fn along_runs<'levels>(
        &self,
        kernel: &str,
        levels: impl Iterator<Item = &'levels Range<usize>>,
        tensors: &[(&str, Parameter)],
    ) -> Result<()> {
        let parts = (self.heads.value_head_dim as usize).div_ceil(RUN_COLUMNS) as i64;
        for level in levels {
            let arguments = [tensors, &[("first_run", Int(level.start as i64))], &self.sizes()].concat();
            // SAFETY: the runs name this pack's tokens and chunks, and slots below the counts that came with them.
            unsafe {
                self.kernels.launch(
                    &self.variant(kernel),
                    [level.len() as i64, self.heads.value * parts],
                    &arguments,
                )
            }?;
        }
        Ok(())
    }

    fn variant(&self, kernel: &str) -> String {
        format!("{kernel}_{}", if self.heads.erases { "delta" } else { "mamba" })
    }

    fn each_chunk(&self, heads: i64) -> [i64; 2] {
        [self.chunks.size()[0], heads]
    }

    fn sizes(&self) -> [(&'static str, Parameter<'static>); 4] {
        let heads = self.heads;
        [
            ("row_vectors", Int(heads.channels() / VECTOR)),
            ("key_vectors", Int(heads.key_head_dim / VECTOR)),
            ("value_vectors", Int(heads.value_head_dim / VECTOR)),
            ("group", Int(heads.value / heads.key)),
        ]
    }

    /// Allocates `width` elements for each token and value head.
    fn by_token(&self, width: i64, kind: Kind) -> Result<Tensor> {
        Ok(Tensor::f_empty(
            [self.projected.size()[0], self.heads.value * width],
            (kind, self.projected.device()),
        )?)
    }

    fn empty_states(&self, count: i64, kind: Kind) -> Result<Tensor> {
        let DeltaHeads { value, key_head_dim, value_head_dim, .. } = self.heads;
        Ok(Tensor::f_empty([count, value, key_head_dim, value_head_dim], (kind, self.projected.device()))?)
    }
}
