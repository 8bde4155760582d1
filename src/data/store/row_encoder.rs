//! Turns one record into its examples. The tokenising threads all run this, on different records.

use std::collections::HashMap;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::chat::{Encoder, LengthLimits, Rejection, has_whole_images};
use crate::data::example::{Annotation, RewardColumns};
use crate::data::images::{ImageFolder, RowImage};
use crate::data::read::{Fields, RawRecord};
use crate::data::rows::{
    Body, MediaColumns, RowKind, RowLayout, Sample, list_images, read_label, read_margin,
};
use crate::data::summary::{RowNotes, RowOutcome};
use crate::data::{DataKind, Example};
use crate::recipe::DataSettings;

const NO_TOWER: &str = "the model has no vision tower that zrl can use";

pub(super) struct RowEncoder<'run> {
    pub encoder: &'run Encoder<'run>,
    pub limits: &'run LengthLimits,
    pub settings: &'run DataSettings,
    pub columns: &'run [String],
    pub media: &'run MediaColumns,
    /// The folder of the file's images, if the model can read images.
    pub image_folder: Option<&'run ImageFolder>,
    /// Each image that has been read for these records, or its fault, by its reference.
    pub images: &'run HashMap<String, Result<RowImage, String>>,
    pub layout: Option<&'run RowLayout>,
    pub purpose: DataKind,
    /// Whether the records are blocks of one long text.
    pub is_prose: bool,
}

impl RowEncoder<'_> {
    /// Returns a record's examples, with what happened to it on the way. Only a long plain text has several.
    pub fn examples(&self, record: &RawRecord) -> Result<(Vec<Example>, RowNotes), Rejection> {
        let fields = record.fields.as_ref().map_err(Clone::clone)?;
        let layout = self.layout.ok_or_else(|| "the row is empty".to_owned())?;
        self.refuse_unreadable_media(fields).map_err(Rejection::Fatal)?;
        let with_blank_prompt = self.with_blank_prompt(fields, layout);
        let fields = with_blank_prompt.as_ref().unwrap_or(fields);
        let mut notes = RowNotes::default();
        let labels = self.labels(fields, layout, &mut notes)?;
        let (sample, references) = self.sample(fields, layout, &mut notes)?;
        let images = sample.images.clone();

        let is_text = matches!(sample.body, Body::Text(_));
        let mut for_rewards = (self.purpose == DataKind::Prompts).then(|| sample.for_rewards(fields, layout));
        let mut of_tokens = RowNotes::default();
        let mut example = self.encoder.encode(sample, &mut of_tokens)?;
        if let Some(length) = self.limits.window(self.is_prose).filter(|_| is_text && labels.is_empty()) {
            notes.merge(of_tokens);
            return Ok((self.windows(example, length, &mut notes), notes));
        }
        if of_tokens.outcomes.contains(&RowOutcome::Templated) && self.limits.must_shorten(&example) {
            let (whole, _) = self.sample(fields, layout, &mut RowNotes::default())?;
            let shortened = self
                .encoder
                .shorten(&whole, self.limits)
                .ok_or(Rejection::Dropped(RowOutcome::CannotBeTruncated))?;
            example = Example { prompt_key: example.prompt_key, ..shortened.example };
            of_tokens = shortened.notes;
            for_rewards = for_rewards.map(|_| shortened.sample.for_rewards(fields, layout));
        }
        notes.merge(of_tokens);

        let drop_if_equal = |example: &Example, outcome| match &example.completions[..] {
            [chosen, rejected] if self.purpose != DataKind::Scoring && chosen == rejected => {
                Err(Rejection::Dropped(outcome))
            }
            _ => Ok(()),
        };
        drop_if_equal(&example, RowOutcome::Equal)?;
        self.limits.fit(&mut example, &mut notes).map_err(|outcome| match outcome {
            RowOutcome::BeyondContext => Rejection::BeyondContext(example.longest_sequence()),
            other => Rejection::Dropped(other),
        })?;
        drop_if_equal(&example, RowOutcome::EqualOnceTruncated)?;
        if !has_whole_images(&example, &images) {
            return Err(Rejection::Dropped(RowOutcome::CannotBeTruncated));
        }

        if let Some(mut columns) = for_rewards {
            // Rewards and logs get the prompt that the model saw.
            let is_truncated = [RowOutcome::PromptTruncated, RowOutcome::SourceTruncated]
                .iter()
                .any(|cut| notes.outcomes.contains(cut));
            if is_truncated && !self.limits.truncates_markup {
                columns["prompt"] = self.encoder.tokenizer.decode_completion(&example.prompt).into();
            }
            if let Some(folder) = self.image_folder {
                list_images(&mut columns, &references, self.media, folder)?;
            }
            let others = layout.columns_with_roles().into_iter().filter(|name| !columns.contains_key(name));
            let sources: Value =
                others.filter_map(|name| Some((name.clone(), fields.get(&name)?.clone()))).collect();
            let columns = Value::Object(columns).to_string();
            example.annotation =
                Annotation::Prompt(RewardColumns { columns, prompt_sources: sources.to_string() });
        } else if !labels.is_empty() {
            example.annotation = Annotation::Labels(labels);
        }
        // Version 0.1.0 read no margins, and its runs go on as they began.
        if let Some(column) = layout.margin.as_ref().filter(|_| !self.encoder.keeps_lossy_rows) {
            example.annotation = Annotation::Margin(read_margin(fields, column)?);
        }
        Ok((vec![example], notes))
    }

    /// Returns the row with an empty message as its prompt, if it has none and an environment is to supply it.
    fn with_blank_prompt(&self, fields: &Fields, layout: &RowLayout) -> Option<Fields> {
        let RowKind::Prompt { prompt } = &layout.kind else { return None };
        (self.encoder.allows_blank_prompts && fields.get(prompt).is_none_or(Value::is_null)).then(|| {
            let mut fields = fields.clone();
            fields.insert(prompt.clone(), json!([{ "role": "user", "content": "" }]));
            fields
        })
    }

    /// Without its media, a row would teach another task.
    fn refuse_unreadable_media(&self, fields: &Fields) -> Result<(), String> {
        let advice = "If the text is complete without it, remove or rename that column";
        if let Some(column) = MediaColumns::first_filled(fields, &self.media.others) {
            return Err(format!(
                "the column `{column}` is not empty, and zrl cannot train on video or audio. {advice}"
            ));
        }
        match MediaColumns::first_filled(fields, &self.media.images).filter(|_| self.image_folder.is_none()) {
            Some(column) => Err(format!("the column `{column}` is not empty, and {NO_TOWER}. {advice}")),
            None => Ok(()),
        }
    }

    /// Returns the row as a sample, with the references of its images.
    fn sample(
        &self,
        fields: &Fields,
        layout: &RowLayout,
        notes: &mut RowNotes,
    ) -> Result<(Sample, Vec<String>), Rejection> {
        let mut sample = Sample::read(fields, layout, self.purpose, self.encoder.keeps_old_tokens, notes)?
            .ok_or(Rejection::Dropped(RowOutcome::Tie))?;
        if self.purpose.needs_pairs() && matches!(sample.body, Body::Conversation(_)) {
            return Err(Rejection::Fatal(RowLayout::lacks_pairs(self.columns)));
        }
        // A recipe that names the chosen column has said all that there is to say of the layout.
        if let Some(column) =
            sample.overlooked_prompt(fields, layout).filter(|_| self.settings.columns.chosen.is_none())
        {
            return Err(Rejection::Fatal(format!(
                "no column is known as the prompt, but `{column}` looks like one. If it is, add\n  \
                 data.columns = {{ prompt = {column:?} }}\n  \
                 If the completions hold their own prompt, name them there instead"
            )));
        }
        sample.body.add_default_system_prompt(&self.settings.system_prompt);
        sample.body.prefix_prompt(&self.settings.source_prefix).map_err(Rejection::Fatal)?;

        let expects_images = self.image_folder.is_some() && !self.media.images.is_empty();
        let references = sample.take_images(self.media.images_in(fields)?, expects_images)?;
        if self.image_folder.is_none() && !references.is_empty() {
            return Err(format!("a message has an image, and {NO_TOWER}").into());
        }
        let read: Option<Result<_, _>> = references.iter().map(|own| self.images.get(own).cloned()).collect();
        let Some(images) = read else { return Err(Rejection::UnreadImages(references)) };
        sample.images = images?;
        Ok((sample, references))
    }

    /// Returns whether each completion is good, if the objective reads labels. Any other objective drops a bad row.
    fn labels(
        &self,
        fields: &Fields,
        layout: &RowLayout,
        notes: &mut RowNotes,
    ) -> Result<Vec<bool>, Rejection> {
        match (self.purpose, layout.label.as_ref().map(|column| read_label(fields, column))) {
            (DataKind::Labelled, Some(label)) => Ok(vec![label?]),
            (DataKind::Labelled, None) => Ok(vec![true, false]),
            (_, Some(Ok(false))) => Err(Rejection::Dropped(RowOutcome::LabelledBad)),
            (_, label) => {
                let is_blank =
                    |column: &String| fields.get(column).is_none_or(|value| value.is_null() || value == "");
                notes.has_class_label =
                    label.is_some_and(|label| label.is_err()) && !layout.label.iter().all(is_blank);
                Ok(Vec::new())
            }
        }
    }

    fn windows(&self, text: Example, length: usize, notes: &mut RowNotes) -> Vec<Example> {
        let mut windows = self.limits.windows(text, length, notes);
        // A document's windows are held out together. A file of prose is one document, so its windows must part.
        if self.is_prose {
            for (index, window) in (0_u64..).zip(&mut windows) {
                window.prompt_key = xxh3_64_with_seed(&index.to_le_bytes(), window.prompt_key);
            }
        }
        windows
    }
}
