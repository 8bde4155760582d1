//! A decoder's last stage, which applies the final norm and the LM head or score head.

use super::config::{DecoderConfig, NormPlacement};
use super::residual::StreamMixer;
use super::scope::Builder;
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::spec::{HEAD, Rows, StageWork};
use crate::model::{Classifier, Footprint, ParamRole, Stage};
use crate::ops::{
    Compute, FastPath, Graph, HeadValues, KernelCounter, LmHead, LogitBytes, LogitsShape, RmsNorm,
    StageOutputs, Value, lm_head_uploads, mask_upload, target_rows,
};
use crate::pack::{Pack, PackBound, Target, Upload};
use crate::recipe::SCORE_HEAD;

pub(super) struct DecoderHead {
    inputs: StateShape,
    hidden_size: usize,
    /// The vocabulary's size, or `None` for a reward model, whose head has one row.
    vocabulary: Option<usize>,
    norm: FinalNorm,
    head: LmHead,
    logit_scale: f64,
    /// The number of layers that take part in the load-balancing loss.
    balanced_layers: usize,
}

#[derive(Clone, Copy)]
enum FinalNorm {
    Rms(RmsNorm),
    OfStreams(StreamMixer),
}

impl DecoderHead {
    pub fn add_to(builder: &mut Builder, decoder: &DecoderConfig, classifies: bool, balanced_layers: usize) {
        let mut root = builder.root();
        let norm = match decoder.norm_placement {
            NormPlacement::Hyper(shape) => {
                FinalNorm::OfStreams(StreamMixer::new(&mut root.child("hyper_connection_mixer"), shape))
            }
            _ => FinalNorm::Rms(root.norm_with(
                "norm",
                decoder.hidden_size,
                decoder.final_norm.unwrap_or(decoder.norm),
            )),
        };
        let embedding = builder.model.params[0].name.clone();
        let model = &mut builder.model;
        let vocab_matrix = if classifies {
            let padding = decoder.padding_token.and_then(|token| token.try_into().ok());
            model.classifier = Some(Classifier { padding, is_new: false });
            model.unused = Some(HEAD);
            model.vocabulary = decoder.vocabulary as usize;
            model.param(SCORE_HEAD, &[1, decoder.hidden_size], ParamRole::Score)
        } else {
            model.head(
                decoder.tied.then_some(&embedding),
                decoder.vocabulary,
                decoder.hidden_size,
                decoder.logit_soft_cap,
            )
        };
        model.stage(Self {
            inputs: builder.state,
            hidden_size: decoder.hidden_size as usize,
            vocabulary: (!classifies).then_some(decoder.vocabulary as usize),
            norm,
            head: LmHead { vocab_matrix, soft_cap: decoder.logit_soft_cap },
            logit_scale: decoder.logit_scale,
            balanced_layers,
        });
    }
}

/// Returns the number of scored positions, and the targets with their rows counted among those alone.
fn targets_among_scored_rows(pack: &Pack) -> (i64, Vec<Target>) {
    let positions = pack.scored_positions();
    let row_of = |position| positions.partition_point(|&other| other < position) as u32;
    let targets =
        pack.head_targets().into_iter().map(|target| Target { after: row_of(target.after), ..target });
    (positions.len() as i64, targets.collect())
}

impl Stage for DecoderHead {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let (rows, targets) = targets_among_scored_rows(pack);
        let mut uploads = match self.vocabulary {
            Some(vocabulary) => {
                let shape =
                    LogitsShape { rows, hidden_size: self.hidden_size as i64, vocabulary: vocabulary as i64 };
                lm_head_uploads(compute, targets.into(), shape, pack.head_output)
            }
            None => vec![target_rows(targets.into())],
        };
        uploads.push(pack.scored_rows());
        uploads.extend(mask_upload(&pack.sampling_masks));
        uploads
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let DecoderState { stream, router_load, .. } = DecoderState::from_values(inputs, self.inputs);
        let (rows, targets) = targets_among_scored_rows(pack);

        // The last block has usually dropped the unscored rows already.
        let is_selected = stream.tensor.size2()?.0 == rows;
        let scored = if is_selected {
            stream
        } else {
            graph.select_rows(&stream, graph.uploaded_tensor(pack.scored_rows())?)?
        };

        let normed = match self.norm {
            FinalNorm::Rms(norm) => graph.rms_norm(&scored, norm)?,
            FinalNorm::OfStreams(mixer) => {
                let [mean, _] = mixer.forward(graph, &scored)?;
                mean
            }
        };
        let values = match self.vocabulary {
            Some(_) => {
                let scaled = graph.scale(&normed, self.logit_scale)?;
                graph.lm_head(&scaled, self.head, &targets, pack.head_output)?
            }
            None => HeadValues::new(graph.target_scores(&normed, self.head.vocab_matrix, &targets)?),
        };
        let aux_loss =
            router_load.map(|router_load| router_load.losses(graph, self.balanced_layers)).transpose()?;
        let per_target = graph.within_masks(values.per_target, &pack.sampling_masks)?;
        Ok(StageOutputs::Head(HeadValues { per_target, aux_loss, ..values }))
    }

    fn work(&self) -> StageWork {
        StageWork { rows: Rows::Scored, ..StageWork::default() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        match self.norm {
            FinalNorm::Rms(_) => counter.residual_and_norm(self.hidden_size as i64),
            FinalNorm::OfStreams(mixer) => mixer.count_kernels(counter),
        }
        counter.lm_head(
            self.hidden_size as i64,
            self.vocabulary.unwrap_or(1) as i64,
            self.head.soft_cap.is_some(),
        );
    }

    fn footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        let tokens = pack.tokens;
        let vocabulary = self.vocabulary.unwrap_or(1);
        let mut footprint = Footprint::of_head(compute, pack, self.hidden_size, vocabulary);
        if let FinalNorm::OfStreams(mixer) = self.norm {
            footprint.kept += mixer.kept_bytes(compute, tokens);
            footprint.backward += mixer.kept_bytes(compute, tokens);
        }
        if self.head.soft_cap.is_some() && !compute.takes(FastPath::Head) {
            // The backward pass holds the cap's derivative beside a chunk of logits.
            footprint.backward += LogitBytes::new(compute, pack, self.hidden_size, vocabulary).chunk;
        }
        footprint
    }
}
