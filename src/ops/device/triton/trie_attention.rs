//! Launches attention over a trie. `kernels/trie_attention.py` describes the tables of blocks and of spans.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::Parameter::{self, Float, Int, Null};
use super::{TritonKernels, VECTOR, tensors};
use crate::error::Result;
use crate::ops::Heads;

const KERNELS: [&str; 3] = ["trie_attention", "query_gradients", "key_gradients"];
const WIDTHS: [i64; 3] = [128, 256, 512];
/// This window stands for none, and leaves the kernels' int32 sums room.
const UNBOUNDED: usize = 1 << 30;

/// The inputs of one layer's attention. The queries, keys and values are contiguous.
pub(in crate::ops) struct TrieAttention {
    pub kernels: TritonKernels,
    pub heads: Heads,
    pub inputs: [Tensor; 3],
    /// The blocks and then the spans of each kernel.
    pub tables: Rc<[Tensor]>,
    /// The bits of the keys that each query attends to, and the number of positions that a bit stands for.
    pub selection: Option<(Tensor, i64)>,
}

impl TritonKernels {
    pub(in crate::ops) fn has_trie_attention(heads: Heads) -> bool {
        heads.head_dim % VECTOR == 0 && heads.head_dim <= WIDTHS[2]
    }

    /// Returns the rows in a block of the forward kernel, of the queries' gradients and of the keys' gradients.
    pub(in crate::ops) fn rows_of_attention(&self, heads: Heads) -> Result<[usize; 3]> {
        let rows = |kernel| self.find(&variant(kernel, heads)).map(|(cubin, _)| cubin.rows);
        Ok([rows(0)?, rows(1)?, rows(2)?])
    }
}

impl TrieAttention {
    /// Returns the output, and the log-sum-exp of shape `[tokens, heads]`.
    pub fn forward(&self, sinks: Option<&Tensor>) -> Result<[Tensor; 2]> {
        let query = &self.inputs[0];
        let output = query.f_empty_like()?;
        let log_sums = Tensor::f_empty([query.size2()?.0, self.heads.query], (Kind::Float, query.device()))?;
        let others = [
            ("sinks", sinks.map_or(Null, Parameter::Tensor)),
            ("output", Parameter::Tensor(&output)),
            ("log_sums", Parameter::Tensor(&log_sums)),
            ("has_sinks", Int(sinks.is_some().into())),
        ];
        self.launch(0, self.heads.query, &others)?;
        Ok([output, log_sums])
    }

    /// Returns the gradients of the inputs, and then `dot(output, grad_output)` for each token and head.
    pub fn backward(
        &self,
        [output, log_sums]: &[Tensor; 2],
        grad_output: &Tensor,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let gradients = self.inputs.iter().map(Tensor::f_empty_like).collect::<Result<Vec<_>, _>>()?;
        let (grad_output, projections) = (grad_output.f_contiguous()?, log_sums.f_empty_like()?);
        let of_queries = [
            ("output", output),
            ("log_sums", log_sums),
            ("grad_output", &grad_output),
            ("grad_query", &gradients[0]),
            ("projections", &projections),
        ];
        self.launch(1, self.heads.query, &tensors(of_queries))?;
        let of_keys = [
            ("projections", &projections),
            ("log_sums", log_sums),
            ("grad_output", &grad_output),
            ("grad_keys", &gradients[1]),
            ("grad_values", &gradients[2]),
        ];
        self.launch(2, self.heads.key_value, &tensors(of_keys))?;
        Ok((gradients, projections))
    }

    fn launch(&self, kernel: usize, programs: i64, others: &[(&str, Parameter)]) -> Result<()> {
        let Self { heads, inputs: [query, keys, values], selection, .. } = self;
        let (blocks, spans) = (&self.tables[2 * kernel], &self.tables[2 * kernel + 1]);
        let inputs = [
            ("query", Parameter::Tensor(query)),
            ("keys", Parameter::Tensor(keys)),
            ("values", Parameter::Tensor(values)),
            ("selection", selection.as_ref().map_or(Null, |(bits, _)| Parameter::Tensor(bits))),
            ("blocks", Parameter::Tensor(blocks)),
            ("spans", Parameter::Tensor(spans)),
        ];
        let settings = [
            ("group", Int(heads.query / heads.key_value)),
            ("head_vectors", Int(heads.head_dim / VECTOR)),
            ("window", Int(heads.window.unwrap_or(UNBOUNDED).min(UNBOUNDED) as i64)),
            ("selection_width", Int(selection.as_ref().map_or(0, |(bits, _)| bits.size()[1]))),
            ("selection_step", Int(selection.as_ref().map_or(1, |&(_, step)| step))),
            ("scale", Float(heads.scale)),
            ("soft_cap", Float(heads.soft_cap.unwrap_or(0.0))),
        ];
        let grid = [blocks.size()[0], programs];
        // SAFETY: the tables are those of the inputs' pack, and a selection has a bit for each position of every query.
        unsafe { self.kernels.launch(&variant(kernel, *heads), grid, &[&inputs, others, &settings].concat()) }
    }
}

fn variant(kernel: usize, heads: Heads) -> String {
    let columns = WIDTHS.into_iter().find(|&columns| columns >= heads.head_dim).unwrap_or(WIDTHS[2]);
    format!("{}_{columns}", KERNELS[kernel])
}
