//! The example of docs/families.md: a new block that has no hand-written backward.

use tch::{Kind, Tensor};

use super::{Footprint, ModelSpec, ParamRole, Stage};
use crate::error::Result;
use crate::ops::check::relative_error;
use crate::ops::{Compute, Graph, Linear, ParamId, StageOutputs, Stored, Value, Weights, random};
use crate::pack::{Pack, PackBound};

const TOKENS: i64 = 7;
const WIDTH: i64 = 6;
const INNER: i64 = 10;

/// A block that computes `stream + down(tanh(alpha * up(stream)))` with a learned vector `alpha`.
#[derive(Clone, Copy)]
struct TanhBlock {
    up: Linear,
    alpha: ParamId,
    down: Linear,
}

impl Stage for TanhBlock {
    fn forward(&self, graph: &mut Graph, _: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let stream = &inputs[0];
        let hidden = graph.linear(stream, self.up)?;
        let alpha = graph.parameter(self.alpha)?;
        let hidden =
            graph.derived([&hidden, &alpha], |[hidden, alpha]| Ok(hidden.f_mul(alpha)?.f_tanh()?))?;
        let update = graph.linear(&hidden, self.down)?;
        let stream = graph.derived([stream, &update], |[stream, update]| Ok(stream.f_add(update)?))?;
        Ok(StageOutputs::Hidden(vec![stream]))
    }

    fn footprint(&self, _: Compute, _: PackBound) -> Footprint {
        Footprint::default()
    }
}

/// Draws fp32 values that bf16 represents exactly, so that both precisions start from the same numbers.
fn draw(key: usize, shape: &[i64]) -> Tensor {
    let values = random::normal(key as u64, 0..shape.iter().product::<i64>() as usize, 0.5).unwrap();
    values.to_kind(Kind::BFloat16).to_kind(Kind::Float).view(shape)
}

#[test]
fn a_block_without_a_hand_written_backward_has_the_gradients_of_plain_autograd() {
    let mut model = ModelSpec::default();
    let block = TanhBlock {
        up: model.linear("block.up", INNER, WIDTH, true),
        alpha: model.param("block.alpha", &[INNER], ParamRole::Gain),
        down: model.linear("block.down", WIDTH, INNER, false),
    };
    model.layer(block);
    let (stage, ids) = &model.stages[0];

    let params: Vec<_> =
        ids.iter().map(|id| draw(id.0, &model.params[id.0].shape).set_requires_grad(true)).collect();
    let [up, bias, alpha, down] = &params[..] else { panic!("the block declares four parameters") };
    let input = draw(10, &[TOKENS, WIDTH]).set_requires_grad(true);
    let grad_output = draw(11, &[TOKENS, WIDTH]);
    let expected = &input + (input.linear(up, Some(bias)) * alpha).tanh().mm(&down.tr());
    (&expected * &grad_output).sum(None).backward();

    for (kind, tolerance) in [(Kind::Float, 1e-5), (Kind::BFloat16, 3e-2)] {
        let compute = Compute { kind, matmul_kind: kind, ..Compute::PORTABLE };
        let mut weights = Weights::default();
        for (&id, param) in ids.iter().zip(&params) {
            weights.values.insert(id, Stored::Dense(param.detach().to_kind(kind)));
            weights.gradients.insert(id, param.zeros_like());
        }

        let forward = |graph: &mut Graph, inputs: &[Value]| stage.forward(graph, &Pack::new(), inputs);
        let (outputs, tape) = Graph::run(compute, &weights, &[input.detach()], true, forward).unwrap();
        let grad_outputs = StageOutputs::Hidden(vec![Some(grad_output.copy())]);
        let grad_inputs = tape.unwrap().backward(grad_outputs, &weights).unwrap();

        let assert_close = |name: &str, actual: &Tensor, expected: &Tensor| {
            let error = relative_error(actual, expected).unwrap();
            assert!(error < tolerance, "{name} in {kind:?} is off by {error}");
        };
        assert_close("the output", &outputs.into_hidden().unwrap()[0], &expected.detach());
        assert_close("the input's gradient", grad_inputs[0].as_ref().unwrap(), &input.grad());
        for (id, param) in ids.iter().zip(&params) {
            assert_close(&model.params[id.0].name, &weights.gradients[id], &param.grad());
        }
    }
}
