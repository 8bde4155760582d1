//! Puts a row's images into its rendered text and into its tokens, as transformers' processors do.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::Example;
use crate::data::images::RowImage;
use crate::pack::{image_number, image_tokens};

/// Replaces the mark that the template has printed for each of `images` by that image's placeholders.
pub(super) fn expand_marks(text: &str, images: &[RowImage]) -> Result<String, String> {
    let mark = images.first().map_or("", |image| &image.layout.mark);
    let mut pieces = text.split(mark);
    if pieces.clone().count() != images.len() + 1 {
        return Err(format!(
            "the rendered text has `{mark}` {} times for {} images. Either the chat template prints no images, or a message \
             spells that token",
            pieces.count() - 1,
            images.len()
        ));
    }
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for (image, piece) in images.iter().zip(pieces) {
        expanded.extend([&image.layout.text, piece]);
    }
    Ok(expanded)
}

/// Gives each placeholder in `example` the number of its image. No such token is scored, since a model never writes one.
pub(super) fn number_placeholders(example: &mut Example, images: &[RowImage]) -> Result<(), String> {
    let Some(placeholder) = images.first().map(|image| image.layout.placeholder) else { return Ok(()) };
    let fault = || "the tokenizer does not give the images the tokens that their processor does".to_owned();
    let mut numbered =
        images.iter().flat_map(|image| image_tokens(image.number, image.layout.tokens, image.layout.columns));
    let completion = match &mut example.completions[..] {
        [only] => &mut only[..],
        _ => &mut [],
    };
    for token in example.prompt.iter_mut().chain(completion).filter(|token| **token == placeholder) {
        *token = numbered.next().ok_or_else(fault)?;
    }
    if !has_whole_images(example, images) || example.own_tokens().any(|token| token == placeholder) {
        return Err(fault());
    }

    if let [completion] = &example.completions[..] {
        let is_context =
            |&index: &usize| image_number(completion[index]).is_some() || !example.is_scored(index);
        let context: Vec<_> = (0..completion.len()).filter(is_context).collect();
        let runs = context.chunk_by(|one, next| one + 1 == *next);
        example.unscored = runs.map(|run| run[0]..run[0] + run.len()).collect();
    }
    for image in images {
        example.prompt_key = xxh3_64_with_seed(&image.hash.to_le_bytes(), example.prompt_key);
    }
    example.later_sequences.iter_mut().try_for_each(|later| number_placeholders(later, images))
}

/// Returns whether each of the example's sequences has the first of the row's `images`, or several, each with all its tokens.
pub(in crate::data) fn has_whole_images(example: &Example, images: &[RowImage]) -> bool {
    let is_whole = |sequence: &Example| {
        sequence.images().iter().zip(images).all(|((_, tokens), image)| *tokens == image.layout.tokens)
    };
    images.is_empty() || example.with_later_sequences().all(is_whole)
}
