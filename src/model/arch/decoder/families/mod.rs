//! The families of decoders. Each is a short declaration of the parts that its layers have.

mod deepseek;
mod gemma;
mod gpt_oss;
mod lfm;
mod llama;
mod mistral;
mod muse;
mod nemotron;
mod olmo;
mod qwen;

pub(super) use qwen::QWEN3_VL_TEXT;

use super::family::Family;

pub(in crate::model) fn families() -> impl Iterator<Item = &'static Family> {
    [
        llama::FAMILIES,
        mistral::FAMILIES,
        qwen::FAMILIES,
        gemma::FAMILIES,
        gpt_oss::FAMILIES,
        deepseek::FAMILIES,
        olmo::FAMILIES,
        lfm::FAMILIES,
        muse::FAMILIES,
        nemotron::FAMILIES,
    ]
    .into_iter()
    .flatten()
}
