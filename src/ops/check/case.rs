//! Runs one operation forward and backward on reproducible inputs.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::ModelSizes;
use super::comparison::{NamedTensors, Tolerance};
use super::inputs::draw;
use crate::error::{Error, Result};
use crate::ops::linear::nf4;
use crate::ops::{
    BlockFormat, Compute, DropoutState, Graph, LoraUpdate, ParamId, StageOutputs, Stored, Tape, Value,
    Weights,
};
use crate::pack::{Pack, PackLayout};

type Operation = Box<dyn Fn(&mut Graph, &Pack, &[Value]) -> Result<Vec<Value>>>;

/// One operation to check, with a description of the random inputs and parameters that it runs on.
pub(super) struct Case {
    pub name: String,
    pub operation: Operation,
    pub widths: ModelSizes,
    /// The widths of the inputs, which have a row for each token.
    pub inputs: Vec<i64>,
    /// The standard deviation of the inputs.
    pub deviation: f32,
    pub tolerance: Tolerance,
    /// Whether the first input is in fp32, as the residual stream is.
    pub reads_stream: bool,
    /// The shape of each parameter.
    pub params: Vec<Vec<i64>>,
    /// The number of leading parameters that are stored in NF4.
    pub quantized: usize,
    /// The LoRA update of each of the first parameters.
    pub lora: Vec<LoraUpdate>,
    pub layout: PackLayout,
}

/// A case with all its tensors on the device, which can run any number of times.
pub(super) struct PreparedCase<'case> {
    case: &'case Case,
    compute: Compute,
    pack: Pack,
    inputs: Vec<Tensor>,
    weights: Weights,
    grad_outputs: Vec<Tensor>,
}

impl Case {
    pub fn new(
        name: &str,
        widths: ModelSizes,
        operation: impl Fn(&mut Graph, &Pack, &[Value]) -> Result<Value> + 'static,
    ) -> Self {
        Self::with_outputs(name, widths, move |graph, pack, inputs| Ok(vec![operation(graph, pack, inputs)?]))
    }

    pub fn with_outputs(
        name: &str,
        widths: ModelSizes,
        operation: impl Fn(&mut Graph, &Pack, &[Value]) -> Result<Vec<Value>> + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            operation: Box::new(operation),
            widths,
            inputs: Vec::new(),
            deviation: 1.0,
            tolerance: Tolerance::ELEMENTWISE,
            reads_stream: false,
            params: Vec::new(),
            quantized: 0,
            lora: Vec::new(),
            layout: PackLayout::Causal,
        }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Draws the case's inputs, parameters and output gradients for `pack`. `lay_out` may change how each input and
    /// gradient lies in memory.
    pub fn prepare(
        &self,
        compute: Compute,
        pack: Pack,
        lay_out: impl Fn(Tensor) -> Tensor,
    ) -> Result<PreparedCase<'_>> {
        let pack = pack.arranged(self.layout).unwrap_or(pack);
        let mut inputs = Vec::new();
        for (index, &width) in self.inputs.iter().enumerate() {
            let kind = if self.reads_stream && index == 0 { Kind::Float } else { compute.kind };
            inputs.push(lay_out(draw(
                index,
                &[pack.all_tokens() as i64, width],
                self.deviation,
                kind,
                compute.device,
            )?));
        }
        let weights = self.weights(compute, &pack)?;
        let mut prepared =
            PreparedCase { case: self, compute, pack, inputs, weights, grad_outputs: Vec::new() };
        for (key, output) in (100..).zip(prepared.forward(false)?.0) {
            prepared.grad_outputs.push(lay_out(draw(
                key,
                &output.size(),
                1.0,
                output.f_kind()?,
                compute.device,
            )?));
        }
        Ok(prepared)
    }

    /// Makes parameters that are neighbours in flat buffers, as those of a unit are.
    fn weights(&self, compute: Compute, pack: &Pack) -> Result<Weights> {
        let mut weights = Weights {
            lora: Rc::new((0..).map(ParamId).zip(self.lora.iter().copied()).collect()),
            dropout_state: Some(Rc::new(DropoutState::new(1, pack, compute.device)?)),
            ..Weights::default()
        };
        let lengths: Vec<i64> = self.params.iter().map(|shape| shape.iter().product()).collect();
        let draw_all = |key, deviation, kind| -> Result<_> {
            Ok(draw(key, &[lengths.iter().sum()], deviation, kind, compute.device)?
                .f_split_with_sizes(&lengths, 0)?)
        };
        // This deviation gives a matmul's results the same magnitude at any width.
        let values = draw_all(10, 2.33 / (self.widths.hidden as f32).sqrt(), compute.kind)?;
        // The gradient buffers start nonzero, to check that the operation accumulates into them.
        let gradients = draw_all(20, 1.0, Kind::Float)?;

        let mut blocks = values[..self.quantized].iter().map(nf4::quantize).collect::<Result<Vec<_>>>()?;
        if !blocks.is_empty() {
            blocks = Tensor::f_cat(&blocks, 0)?.f_chunk(self.quantized as i64, 0)?;
        }
        for (index, shape) in self.params.iter().enumerate() {
            let stored = match blocks.get(index) {
                Some(blocks) => Stored::Quantized {
                    format: BlockFormat::Nf4,
                    blocks: blocks.shallow_clone(),
                    shape: shape.clone(),
                    compute,
                },
                None => {
                    weights.gradients.insert(ParamId(index), gradients[index].f_view(&shape[..])?);
                    Stored::Dense(values[index].f_view(&shape[..])?)
                }
            };
            weights.values.insert(ParamId(index), stored);
        }
        Ok(weights)
    }
}

impl PreparedCase<'_> {
    /// Runs the operation forward and backward, and returns its outputs and the gradient of each input that got one.
    pub fn run(&self) -> Result<(Vec<Tensor>, Vec<Option<Tensor>>)> {
        let (outputs, tape) = self.forward(true)?;
        let Some(tape) = tape else { return Ok((outputs, Vec::new())) };
        let grad_outputs = self.grad_outputs.iter().map(|gradient| Some(gradient.shallow_clone())).collect();
        Ok((outputs, tape.backward(StageOutputs::Hidden(grad_outputs), &self.weights)?))
    }

    /// Runs the operation, and returns its outputs, the gradients of its inputs, and what it added to those of its parameters.
    pub fn results(&self) -> Result<NamedTensors> {
        let of_params = || {
            (0..self.case.params.len())
                .filter_map(|index| Some((index, self.weights.gradient(ParamId(index))?)))
        };
        let before = of_params()
            .map(|(_, sum)| sum.f_to_dtype(Kind::Float, false, true))
            .collect::<Result<Vec<_>, _>>()?;
        let (outputs, mut grad_inputs) = self.run()?;

        let mut results: NamedTensors =
            (0..).zip(outputs).map(|(index, output)| (format!("output {index}"), output)).collect();
        for index in 0..self.inputs.len() {
            let name = format!("the gradient of input {index}");
            // The portable definition shares its tape with the kernels, and so could lack the same gradient.
            let Some(gradient) = grad_inputs.get_mut(index).and_then(Option::take) else {
                return Err(Error::Failure(format!("{name} is missing")));
            };
            results.push((name, gradient));
        }
        for ((index, sum), before) in of_params().zip(before) {
            results.push((format!("the gradient of parameter {index}"), sum.f_sub(&before)?));
        }
        Ok(results)
    }

    fn forward(&self, record: bool) -> Result<(Vec<Tensor>, Option<Tape>)> {
        let (outputs, tape) =
            Graph::run(self.compute, &self.weights, &self.inputs, record, |graph, inputs| {
                Ok(StageOutputs::Hidden((self.case.operation)(graph, &self.pack, inputs)?))
            })?;
        Ok((outputs.into_hidden()?, tape))
    }
}
