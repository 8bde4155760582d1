//! Runs a part of a stage on a long pack one tile of tokens at a time, so that its intermediate tensors have the size of a tile.
//!
//! The forward pass keeps only the part's inputs, and the backward pass computes each tile again just before it backpropagates it.
//! Tiles are used only where that costs nothing: in a pass without gradients, and in a stage that gradient checkpointing recomputes anyway.

use std::ops::Range;

use tch::Tensor;

use super::graph::required;
use crate::error::Result;
use crate::ops::{Compute, Graph, OpKind, StageOutputs, Tape, Value, Weights};

/// The inputs of a part in which each token's result depends on that token alone.
pub(crate) struct TiledInputs {
    /// The values that have a row for each token.
    pub rows: Vec<Value>,
    /// The sums over tokens, to which the part adds each tile's share.
    pub sums: Vec<Value>,
    /// Whether the part's results are the stage's outputs, which a recomputed stage has no need of.
    pub ends_stage: bool,
}

/// A part with all its inputs, of which any tile can be run.
struct Tiles<Part> {
    compute: Compute,
    on_encoder_tokens: bool,
    count: usize,
    rows: Vec<Tensor>,
    part: Part,
}

impl Graph<'_> {
    /// Returns whether `tiled` should be used for a part whose input is `rows`.
    pub fn should_tile(&self, rows: &Value) -> bool {
        self.tile_count(rows) > 1 && (!self.is_recording() || self.weights.is_recomputed)
    }

    fn tile_count(&self, rows: &Value) -> usize {
        self.weights.tiles.unwrap_or(tokens_of(&rows.tensor).div_ceil(self.compute.tile_tokens))
    }

    /// Runs `part` on each tile. It gets the tile's rows and then the sums so far, and returns one value with the tile's rows and
    /// then the new sums. This method returns the same for all tokens.
    pub fn tiled(
        &mut self,
        TiledInputs { rows, sums, ends_stage }: TiledInputs,
        part: impl Fn(&mut Graph, &[Value]) -> Result<Vec<Value>> + 'static,
    ) -> Result<Vec<Value>> {
        let tensors =
            |values: &[Value]| values.iter().map(|value| value.tensor.shallow_clone()).collect::<Vec<_>>();
        let tiles = Tiles {
            compute: self.compute,
            on_encoder_tokens: self.on_encoder_tokens,
            count: self.tile_count(&rows[0]),
            rows: tensors(&rows),
            part,
        };
        let first_sums = tensors(&sums);
        let outputs = if ends_stage && self.weights.is_recomputed {
            [Tensor::new()].into_iter().chain(tensors(&sums)).collect()
        } else {
            tiles.forward(self.weights, tensors(&sums))?
        };
        let inputs: Vec<_> = rows.iter().chain(&sums).collect();
        Ok(self.record_list(OpKind::Elementwise, outputs, &inputs, move |gradients, weights| {
            tiles.backward(weights, &first_sums, gradients)
        }))
    }

    /// Returns the part of `tensor` that belongs to the current tile. Its dimension `dim` has an entry for each of the pack's tokens.
    pub(in crate::ops) fn within_tile(&self, tensor: &Tensor, dim: i64) -> Result<Tensor> {
        self.tile.as_ref().map_or_else(|| Ok(tensor.shallow_clone()), |tile| narrow(tensor, dim, tile))
    }
}

impl<Part: Fn(&mut Graph, &[Value]) -> Result<Vec<Value>>> Tiles<Part> {
    fn forward(&self, weights: &Weights, mut sums: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut output = None;
        for tile in self.ranges() {
            (sums, _) = self.run(weights, &tile, &sums, false)?;
            self.store(&mut output, &tile, &sums.remove(0))?;
        }
        Ok(output.into_iter().chain(sums).collect())
    }

    /// Returns the gradients of the rows and then of the sums. A tile only adds to the sums, so neither their values nor their
    /// gradients depend on the other tiles.
    fn backward(
        &self,
        weights: &Weights,
        sums: &[Tensor],
        mut gradients: Vec<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let grad_output = required(gradients.remove(0))?;
        let mut grad_rows: Vec<Option<Tensor>> = self.rows.iter().map(|_| None).collect();
        for tile in self.ranges() {
            let (_, Some(tape)) = self.run(weights, &tile, sums, true)? else { continue };
            let mut of_outputs = vec![Some(narrow(&grad_output, 0, &tile)?)];
            of_outputs.extend(gradients.iter().map(|gradient| gradient.as_ref().map(Tensor::shallow_clone)));
            let of_inputs = tape.backward(StageOutputs::Hidden(of_outputs), weights)?;
            for (whole, of_tile) in grad_rows.iter_mut().zip(of_inputs) {
                self.store(whole, &tile, &required(of_tile)?)?;
            }
        }
        let grad_sums = gradients
            .into_iter()
            .zip(sums)
            .map(|(gradient, sum)| Ok(gradient.map_or_else(|| sum.f_zeros_like(), Ok)?));
        grad_rows.into_iter().map(required).chain(grad_sums).collect()
    }

    /// Returns tiles of nearly equal size, since a small last one would not fill the device.
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<Part> {
        let tokens = tokens_of(&self.rows[0]);
        let count = self.count;
        (0..count).map(move |index| index * tokens / count..(index + 1) * tokens / count)
    }

    fn run(
        &self,
        weights: &Weights,
        tile: &Range<usize>,
        sums: &[Tensor],
        record: bool,
    ) -> Result<(Vec<Tensor>, Option<Tape>)> {
        let mut inputs = self.rows.iter().map(|rows| narrow(rows, 0, tile)).collect::<Result<Vec<_>>>()?;
        inputs.extend(sums.iter().map(Tensor::shallow_clone));
        let (outputs, tape) = Graph::run(self.compute, weights, &inputs, record, |graph, inputs| {
            graph.tile = Some(tile.clone());
            graph.on_encoder_tokens = self.on_encoder_tokens;
            Ok(StageOutputs::Hidden((self.part)(graph, inputs)?))
        })?;
        Ok((outputs.into_hidden()?, tape))
    }

    /// Copies a tile's `rows` into the tensor of all tokens, which the first tile allocates.
    fn store(&self, whole: &mut Option<Tensor>, tile: &Range<usize>, rows: &Tensor) -> Result<()> {
        let shape = [tokens_of(&self.rows[0]) as i64, rows.size2()?.1];
        let whole = match whole {
            Some(whole) => whole,
            None => whole.insert(Tensor::f_empty(shape, (rows.f_kind()?, rows.device()))?),
        };
        Ok(narrow(whole, 0, tile)?.f_copy_(rows)?)
    }
}

fn tokens_of(rows: &Tensor) -> usize {
    rows.size()[0] as usize
}

pub(in crate::ops) fn narrow(tensor: &Tensor, dim: i64, range: &Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(dim, range.start as i64, range.len() as i64)?)
}
