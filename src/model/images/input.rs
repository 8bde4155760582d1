//! The place where a model's stages get the embeddings of a pack's images.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use tch::{Kind, Tensor};

use super::tower_size::TowerSize;
use crate::error::{Error, Result};
use crate::ops::{Compute, Graph, Value};
use crate::pack::{Pack, PackedImage, Upload, has_images, index_tensor};

/// A Python process that has imported torch and transformers takes this much, and so does its CUDA context.
const PROCESS_BYTES: u64 = 800 << 20;

/// Gives the embeddings of images by their numbers.
pub(in crate::model) trait EmbeddingSource {
    /// Returns a tensor of shape `[1 + feature layers, tokens, hidden size]` for each image, on the host.
    fn embeddings(&self, compute: Compute, images: &[PackedImage]) -> Result<Vec<Tensor>>;

    /// Returns the number of tokens of the largest image.
    fn most_tokens(&self) -> usize;
}

pub(crate) struct ImageInput {
    /// The token that transformers has in an image's place.
    pub(in crate::model) placeholder: u32,
    /// The number of first layers after which further features of the tower are added, which is Qwen3-VL's DeepStack.
    pub(in crate::model) feature_layers: usize,
    pub(in crate::model) hidden_size: i64,
    /// The modules of the tower and its projector.
    pub(in crate::model) modules: &'static [&'static str],
    pub size: TowerSize,
    /// The latest source that is still alive serves. A server's base outlives its jobs, and scores other rows between their steps.
    sources: RefCell<Vec<Weak<dyn EmbeddingSource>>>,
}

impl ImageInput {
    pub(in crate::model) fn new(
        placeholder: u32,
        feature_layers: usize,
        hidden_size: i64,
        modules: &'static [&'static str],
        size: TowerSize,
    ) -> Self {
        Self { placeholder, feature_layers, hidden_size, modules, size, sources: RefCell::default() }
    }

    pub(in crate::model) fn read_from(&self, source: Weak<dyn EmbeddingSource>) {
        let sources = &mut *self.sources.borrow_mut();
        sources.retain(|own| own.strong_count() > 0);
        sources.push(source);
    }

    fn source(&self) -> Option<Rc<dyn EmbeddingSource>> {
        self.sources.borrow().iter().rev().find_map(Weak::upgrade)
    }

    /// Returns whether the model has been given images to read.
    pub fn is_open(&self) -> bool {
        self.source().is_some()
    }

    /// Returns the bytes that the tower's process takes on the device, and on the host of a GPU. Both are 0 without images.
    pub fn tower_bytes(&self, compute: Compute) -> [u64; 2] {
        let Some(source) = self.source() else { return [0, 0] };
        let on_host = if compute.device.is_cuda() { 2 * PROCESS_BYTES } else { 0 };
        [PROCESS_BYTES + self.size.bytes(compute.kind, source.most_tokens()), on_host]
    }

    /// Returns the upload of the rows that images have among this rank's tokens and of their embeddings, if there are any.
    pub(in crate::model) fn upload<'pass>(
        &'pass self,
        compute: Compute,
        pack: &'pass Pack,
    ) -> Option<Upload<'pass>> {
        let build = move || {
            let source = self
                .source()
                .ok_or(Error::Failure("a model was given no images, which is a bug in zrl".into()))?;
            let own = pack.own_tokens();
            let is_own = |&row: &u32| own.contains(&(row as usize));
            let mut images = pack.images();
            images.retain(|image| image.rows.iter().any(is_own));
            // The first and the last image may lie partly in another rank's tokens.
            let all_rows = || images.iter().flat_map(|image| image.rows.iter().copied());
            let rows = index_tensor(all_rows().filter(is_own).map(|row| row - own.start as u32))?;
            let first = all_rows().take_while(|row| !is_own(row)).count();
            let embeddings = Tensor::f_cat(&source.embeddings(compute, &images)?, 1)?;
            let embeddings = embeddings.f_narrow(1, first as i64, rows.size1()?)?;
            Ok(vec![rows, embeddings])
        };
        has_images(&pack.tokens[pack.own_tokens()]).then(|| Upload::new("the images' embeddings", (), build))
    }

    /// Replaces the rows of the image tokens in the fp32 `stream` by their embeddings.
    pub(in crate::model) fn scatter(&self, graph: &mut Graph, pack: &Pack, stream: Value) -> Result<Value> {
        let Some((rows, embeddings)) = self.layer(graph, pack, 0)? else { return Ok(stream) };
        graph.replace_rows(&stream, rows, &embeddings)
    }

    /// Adds to the image tokens' rows of `stream` the features that follow the layer with this index.
    pub(in crate::model) fn add_features(
        &self,
        graph: &mut Graph,
        pack: &Pack,
        layer: usize,
        stream: Value,
    ) -> Result<Value> {
        let Some((rows, features)) = self.layer(graph, pack, 1 + layer)? else { return Ok(stream) };
        graph.add_to_rows(&stream, &rows, &features)
    }

    fn layer(&self, graph: &Graph, pack: &Pack, index: usize) -> Result<Option<(Tensor, Tensor)>> {
        let Some(upload) = self.upload(graph.compute, pack) else { return Ok(None) };
        let lists = graph.uploaded(upload)?;
        Ok(Some((lists[0].shallow_clone(), lists[1].f_select(0, index as i64)?.f_to_kind(Kind::Float)?)))
    }
}
