//! The update: a global norm, clipping, and fused AdamW on this rank's shards.

use tch::{Kind, Tensor};

use super::model::Training;
use super::{Engine, Model};
use crate::error::Result;
use crate::torch::{AdamStep, fused_adamw};

/// fp32 sums of squares lose digits over more elements than this.
const ELEMENTS_IN_A_SUM: i64 = 1 << 20;

/// The settings of one update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the two moments.
    pub betas: [f64; 2],
    /// Added to the denominator.
    pub epsilon: f64,
    /// Applied to matrices, and never to norms or biases.
    pub weight_decay: f64,
    /// The largest gradient norm, or 0 for no clipping.
    pub clip: f64,
}

impl AdamW {
    /// With TRL's defaults for all else.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0, clip: 1.0 }
    }
}

impl Engine {
    /// Applies and clears the gradients of the passes since the last step, and returns their norm before clipping.
    ///
    /// If a gradient or a loss was not finite on any rank, no rank updates anything, and the norm is not finite.
    pub fn step(&mut self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        self.check(model)?;
        model.require_trainable()?;
        let norm = self.gradient_norm(model)?;
        if norm.is_finite() {
            model.version += 1;
            update(model, adamw, norm)?;
        }
        model.saw_bad_loss = false;
        for training in model.units.iter_mut().filter_map(|unit| unit.training.as_mut()) {
            let _ = training.gradient.f_zero_()?;
        }
        Ok(norm)
    }

    fn gradient_norm(&self, model: &Model) -> Result<f64> {
        let gradients = || model.units.iter().filter_map(|unit| Some(&unit.training.as_ref()?.gradient));
        if model.layout.replicated {
            let transfers =
                gradients().map(|gradient| self.group.all_reduce(gradient)).collect::<Result<Vec<_>>>()?;
            transfers.into_iter().try_for_each(|transfer| transfer.wait().map(drop))?;
        }
        let mut squares = Vec::new();
        for gradient in gradients() {
            for part in gradient.f_split(ELEMENTS_IN_A_SUM, 0)? {
                squares.push(part.f_dot(&part)?);
            }
        }
        let own = match (model.saw_bad_loss, model.layout.replicated && self.group.rank > 0) {
            (true, _) => f64::NAN,
            (false, true) => 0.0,
            (false, false) => f64::try_from(Tensor::f_stack(&squares, 0)?.f_sum(Kind::Double)?)?,
        };
        Ok(self.group.sum(&[own])?[0].sqrt())
    }
}

fn update(model: &Model, adamw: &AdamW, norm: f64) -> Result<()> {
    let AdamW { lr, betas, epsilon, weight_decay, clip } = *adamw;
    // As `torch.nn.utils.clip_grad_norm_` has it.
    let gradient_divisor = if clip > 0.0 { ((norm + 1e-6) / clip).max(1.0) } else { 1.0 };
    for (index, unit) in model.units.iter().enumerate() {
        let Some(Training { master, gradient, moments: [first, second] }) = &unit.training else { continue };
        let (mut decayed, mut spared) = (Vec::new(), Vec::new());
        for piece in model.layout.pieces(index) {
            let list =
                if model.blueprint.params[piece.param.0].decays() { &mut decayed } else { &mut spared };
            list.push([
                piece.within(master)?,
                piece.within(gradient)?,
                piece.within(first)?,
                piece.within(second)?,
            ]);
        }
        for (tensors, weight_decay) in [(decayed, weight_decay), (spared, 0.0)] {
            fused_adamw(
                &tensors,
                &AdamStep { step: model.version, lr, betas, epsilon, weight_decay, gradient_divisor },
            )?;
        }
        unit.round_master()?;
    }
    Ok(())
}
