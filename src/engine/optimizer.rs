//! The update: a global norm, clipping, and fused AdamW on this rank's shards.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::layout::windows;
use super::unit::{Training, Unit};
use super::{Engine, Model};
use crate::error::Result;
use crate::model::Param;
use crate::ops::{AdamWTensors, Compute, OpKind};
use crate::recipe::ParamGroup;
use crate::torch::{AdamStep, AsyncCopy, catch_out_of_memory, synchronize};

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
    /// The first that matches a parameter gives its rates.
    pub(crate) groups: Vec<ParamGroup>,
}

impl AdamW {
    /// With TRL's defaults for all else.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0, clip: 1.0, groups: Vec::new() }
    }

    /// The learning rate and the decay.
    fn rates_of(&self, param: &Param) -> (f64, f64) {
        let group = self.groups.iter().find(|group| group.params.matches(&param.name));
        let usual_decay = if param.decays() { self.weight_decay } else { 0.0 };
        (
            group.and_then(|group| group.lr).unwrap_or(self.lr),
            group.and_then(|group| group.weight_decay).unwrap_or(usual_decay),
        )
    }
}

impl Engine {
    /// Applies and clears the gradients of the passes since the last step, and returns their norm before clipping.
    ///
    /// If a gradient or a loss was not finite on any rank, no rank updates anything, and the norm is not finite.
    pub fn step(&mut self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        self.check(model)?;
        model.first_trained_stage()?;
        self.world.enter("the optimizer's update");
        catch_out_of_memory(|| self.clip_and_update(model, adamw))
    }

    fn clip_and_update(&self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        self.profile.ended(OpKind::Waiting);
        let (began, norm) = (Instant::now(), self.gradient_norm(model)?);
        model.updates += u64::from(norm.is_finite());
        model.losses = None;
        for (unit, training) in trained(model) {
            if norm.is_finite() {
                update(self.compute, model, unit, training, adamw, norm)?;
                unit.copy.take();
            } else {
                training.gradient.clear()?;
            }
        }
        self.profile.ended(OpKind::Optimizer);
        model.was_busy_since(began);
        Ok(norm)
    }

    fn gradient_norm(&self, model: &Model) -> Result<f64> {
        let device = self.compute.device;
        for (_, Training { gradient, .. }) in trained(model).filter(|(unit, _)| unit.layout.replicated) {
            let sum = self.group.all_reduce(&gradient.fetch(device)?.wait()?)?.wait()?;
            gradient.store(&sum)?.map(AsyncCopy::wait).transpose()?;
        }
        synchronize(device)?;
        // Those that are on the device, and those that are not.
        let mut squares = [Vec::new(), Vec::new()];
        for (_, Training { gradient, .. }) in
            trained(model).filter(|(unit, _)| !unit.layout.replicated || self.group.rank == 0)
        {
            for window in windows(gradient.len()) {
                for part in gradient.read(window)?.f_split(ELEMENTS_IN_A_SUM, 0)? {
                    squares[usize::from(gradient.home() != device)].push(part.f_dot(&part)?);
                }
            }
        }
        let mut own = 0.0;
        for squares in squares.iter().filter(|squares| !squares.is_empty()) {
            own += f64::try_from(Tensor::f_stack(squares, 0)?.f_sum(Kind::Double)?)?;
        }
        let losses = model.losses.as_ref().map_or(Ok(0.0), f64::try_from)?;
        Ok(self.group.sum(&[if losses.is_finite() { own } else { f64::NAN }])?[0].sqrt())
    }
}

fn trained(model: &Model) -> impl Iterator<Item = (&Unit, &Training)> {
    model.units.iter().filter_map(|unit| Some((&**unit, unit.training.as_ref()?)))
}

/// It runs where the moments are. Whatever is elsewhere comes there a window at a time.
fn update(
    compute: Compute,
    model: &Model,
    unit: &Unit,
    training: &Training,
    adamw: &AdamW,
    norm: f64,
) -> Result<()> {
    let AdamW { betas, epsilon, clip, .. } = *adamw;
    // As `torch.nn.utils.clip_grad_norm_` has it.
    let gradient_divisor = if clip > 0.0 { ((norm + 1e-6) / clip).max(1.0) } else { 1.0 };
    let Training { gradient, moments: [first, second], .. } = training;
    let (stored, home) = ([unit.exact(), gradient, first, second], first.home());
    let rounds_in_place = unit.layout.has_master() && unit.shard.on(home).is_some();
    for window in windows(unit.layout.shard_len()) {
        let buffers = each(stored, |buffer| Ok(buffer.read(window.clone())?.f_to_device(home)?))?;
        let mut groups: Vec<(_, Vec<AdamWTensors>)> = Vec::new();
        for piece in unit.layout.pieces_in(window.clone()) {
            let (start, len) = ((piece.in_shard.start - window.start) as i64, piece.in_shard.len() as i64);
            let updated = AdamWTensors {
                state: each(buffers.each_ref(), |buffer| Ok(buffer.f_narrow(0, start, len)?))?,
                rounded: rounds_in_place.then(|| unit.shard.read(piece.in_shard)).transpose()?,
            };
            let rates = adamw.rates_of(&model.spec.params[piece.param.0]);
            match groups.iter_mut().find(|(known, _)| *known == rates) {
                Some((_, members)) => members.push(updated),
                None => groups.push((rates, vec![updated])),
            }
        }
        for ((lr, weight_decay), members) in groups {
            compute.adamw(
                members,
                &AdamStep { step: model.updates, lr, betas, epsilon, weight_decay, gradient_divisor },
            )?;
        }
        for index in [0, 2, 3] {
            stored[index].write(window.start, &buffers[index])?;
        }
        if unit.layout.has_master() && !rounds_in_place {
            // Rounded first, so that half as much crosses to the device.
            unit.shard.write(window.start, &buffers[0].f_to_kind(unit.layout.kind)?)?;
        }
    }
    if gradient.on(home).is_none() { gradient.clear() } else { Ok(()) }
}

fn each<T>(items: [T; 4], make: impl Fn(T) -> Result<Tensor>) -> Result<[Tensor; 4]> {
    let [first, second, third, fourth] = items.map(make);
    Ok([first?, second?, third?, fourth?])
}
