//! The handles by which operations name parameters without holding them.

/// A parameter's index in its model's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ParamId(pub usize);

#[derive(Clone, Copy)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`
    pub weight: ParamId,
    pub bias: Option<ParamId>,
}

/// LoRA's update of a weight: `scale * up @ down`.
#[derive(Clone, Copy)]
pub(crate) struct LoraUpdate {
    /// `[rank, inputs]`, which PEFT calls A.
    pub down: ParamId,
    /// `[outputs, rank]`, which PEFT calls B.
    pub up: ParamId,
    pub scale: f64,
    pub dropout: f64,
}
