//! Where a pack has images, and the positions that follow from them.

use std::ops::Range;

use super::image_tokens::{FIRST_OF_ROW, IMAGE, begins_image, has_images, image_number};
use super::{Pack, Segment};

/// One image in a pack.
pub(crate) struct PackedImage {
    pub number: u32,
    /// The indices in the pack of the image's tokens, in order. Text may stand between them.
    pub rows: Vec<u32>,
}

impl Pack {
    /// Returns whether any sequence has an image, be it in the pack or in the KV cache.
    pub(crate) fn has_images(&self) -> bool {
        has_images(&self.tokens) || self.cached_tails.iter().any(|tokens| has_images(tokens))
    }

    /// Returns the images whose tokens are in the pack. Sequences that share an image's first token share all of its tokens, so
    /// each image lies in one segment.
    pub(crate) fn images(&self) -> Vec<PackedImage> {
        let mut images: Vec<PackedImage> = Vec::new();
        for (row, &token) in (0..).zip(&self.tokens) {
            let Some(number) = image_number(token) else { continue };
            match images.last_mut().filter(|_| !begins_image(token)) {
                Some(image) => image.rows.push(row),
                None => images.push(PackedImage { number, rows: vec![row] }),
            }
        }
        images
    }

    /// Splits a segment's tokens into runs of text and runs of image tokens. Each comes with whether it is the latter.
    pub(crate) fn runs_of(&self, segment: &Segment) -> Vec<(Range<usize>, bool)> {
        let mut start = segment.tokens.start;
        let runs =
            self.tokens[segment.tokens.clone()].chunk_by(|&one, &next| (one >= IMAGE) == (next >= IMAGE));
        let with_range = |run: &[u32]| {
            start += run.len();
            (start - run.len()..start, run[0] >= IMAGE)
        };
        runs.map(with_range).collect()
    }

    /// Yields the position on the axes of time, height and width of each token in a segment's sequence, from its start to the
    /// segment's end. This is Qwen's M-RoPE, in which an image takes as many positions as its longer side has tokens.
    pub(crate) fn positions_on_axes(&self, segment: usize) -> impl Iterator<Item = [u32; 3]> {
        let own = self.segments[segment].tokens.clone();
        let earlier = self.known_tokens_before(segment, usize::MAX);
        // Cached tokens that the pack does not know are all text.
        let unknown = self.positions[own.start] as usize - earlier.len();
        let tokens = std::iter::repeat_n(0, unknown).chain(earlier).chain(self.tokens[own].iter().copied());

        let (mut next, mut origin, mut row, mut column) = (0, 0, 0, 0);
        tokens.map(move |token| {
            if token < IMAGE {
                next += 1;
                return [next - 1; 3];
            } else if begins_image(token) {
                (origin, row, column) = (next, 0, 0);
            } else if token & FIRST_OF_ROW != 0 {
                (row, column) = (row + 1, 0);
            } else {
                column += 1;
            }
            next = next.max(origin + row.max(column) + 1);
            [origin, origin + row, origin + column]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pack::image_tokens;

    fn prompt(image: u32) -> Vec<u32> {
        [5, 6].into_iter().chain(image_tokens(image, 6, 3)).chain([7]).collect()
    }

    #[test]
    fn prompts_that_differ_only_in_their_image_share_nothing_from_that_image_on() {
        let mut pack = Pack::new();
        for (image, completion) in [(0, [8, 9]), (0, [4, 9]), (1, [8, 9])] {
            pack.push(&prompt(image), &completion).unwrap();
        }
        let lengths: Vec<_> = pack.segments.iter().map(|segment| segment.tokens.len()).collect();
        assert_eq!(lengths, [2 + 6 + 2, 1, 6 + 2]);
        let images: Vec<_> = pack.images().into_iter().map(|image| (image.number, image.rows)).collect();
        assert_eq!(images, [(0, Vec::from_iter(2..8)), (1, Vec::from_iter(11..17))]);
    }

    #[test]
    fn text_goes_on_after_an_images_longer_side() {
        let mut pack = Pack::new();
        pack.push(&prompt(0), &[8, 9]).unwrap();
        pack.push(&prompt(0), &[4, 9]).unwrap();
        let grid = [[2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4]];
        let expected = [&[[0; 3], [1; 3]][..], &grid, &[[5; 3], [6; 3]]].concat();
        assert_eq!(Vec::from_iter(pack.positions_on_axes(1)), expected);
    }
}
