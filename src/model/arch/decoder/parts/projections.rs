//! Several linear layers on the residual stream, which a checkpoint stores either separately or as one fused matrix.

use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::ops::{Graph, KernelCounter, Linear, Projected, Value};

pub(super) enum Projections<const N: usize> {
    Separate([Linear; N]),
    /// The fused layer, with the output width of each part.
    Fused(Linear, [i64; N]),
}

impl<const N: usize> Projections<N> {
    /// Declares the `parts`, each a name and an output width, or else one matrix with the name `fused`.
    pub fn new(scope: &mut Scope, parts: [(&str, i64); N], fused: Option<&str>, has_bias: bool) -> Self {
        let mut linear = |name: &str, outputs| scope.linear(name, outputs, scope.hidden_size(), has_bias);
        let widths = parts.map(|(_, width)| width);
        match fused {
            Some(name) => Self::Fused(linear(name, widths.iter().sum()), widths),
            None => Self::Separate(parts.map(|(name, width)| linear(name, width))),
        }
    }

    pub fn forward(&self, graph: &mut Graph, input: &Value) -> Result<Projected<N>> {
        match self {
            Self::Fused(linear, widths) => Ok(Projected::Joined(graph.linear(input, *linear)?, *widths)),
            Self::Separate(linears) => graph.project(input, *linears),
        }
    }

    pub fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        counter.linear(if let Self::Fused(..) = self { 1 } else { N }, hidden);
    }

    /// Returns each output as `Graph::separate_as_views` does.
    pub fn as_views(&self, graph: &mut Graph, input: &Value) -> Result<[Value; N]> {
        let projected = self.forward(graph, input)?;
        graph.separate_as_views(projected)
    }

    /// Returns each output as a tensor of its own.
    pub fn separately(&self, graph: &mut Graph, input: &Value) -> Result<[Value; N]> {
        let projected = self.forward(graph, input)?;
        graph.separate(projected)
    }
}
