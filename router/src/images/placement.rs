//! Puts images into a prompt. A mark becomes the model's placeholder, and that the image's tokens.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Image, MARK_EDGE, Vision};
use crate::error::{RequestError, ValidationError};
use crate::scheduler::EmbeddedRun;
use crate::text::Input;

/// An image that is repeated counts once against `--max-images`, so this bounds a prompt's text.
const MAX_PLACES: usize = 256;

#[derive(Clone)]
pub struct LoadedImages {
    pub(super) vision: Arc<Vision>,
    pub(super) prefix: String,
    /// By the number in a mark. An image that was refused has no mark.
    pub(super) marked: Arc<[Option<Arc<Image>>]>,
    /// Once they are placed, those of one prompt in order.
    pub(super) images: Vec<Arc<Image>>,
}

impl LoadedImages {
    /// Replaces the marks in a template's `messages`, and returns their images.
    ///
    /// In a user's message an image becomes a part, for which the template writes the placeholder.
    /// Templates drop such parts from other messages, so those get the placeholder itself.
    pub fn place_in_messages(&self, messages: &mut Value) -> Self {
        let mut placed = self.clone();
        for message in messages.as_array_mut().into_iter().flatten() {
            let is_users = message["role"] == "user";
            let content = &mut message["content"];
            let text = content.as_str().or(content[0]["text"].as_str());
            let Some(text) = text.filter(|text| text.contains(&self.prefix)) else {
                continue;
            };
            let pieces = self.split(text, &mut placed);
            *content = match (is_users, content.is_string()) {
                (true, _) => parts(&pieces),
                (false, true) => self.join(&pieces).into(),
                (false, false) => parts(&[&self.join(&pieces)]),
            };
        }
        placed
    }

    /// Replaces the marks in a raw prompt, and returns their images.
    pub fn place_in_text(&self, text: &mut String) -> Self {
        let mut placed = self.clone();
        *text = self.join(&self.split(text, &mut placed));
        placed
    }

    /// Replaces each placeholder with the text that stands for its image.
    pub fn expand(&self, input: &mut Input) -> Result<(), ValidationError> {
        let (model, max) = (&self.vision.model, self.vision.max_images.max(MAX_PLACES));
        if self.images.len() > max {
            return Err(ValidationError::Images(max));
        }
        let texts = Vec::from_iter(self.images.iter().map(|image| image.layout.text.as_str()));
        let replaced = input.replace_token(&model.placeholder, &texts);
        replaced.map_err(|found| ValidationError::Placeholders {
            placeholder: model.placeholder.clone(),
            found,
            images: texts.len(),
        })
    }

    /// Refuses a tokenized prompt that lacks a position for an embedding, or has one too many.
    pub fn check_ids(&self, prompt: &[u32]) -> Result<(), ValidationError> {
        let found = prompt
            .iter()
            .filter(|&&id| id == self.vision.model.token_id);
        let needed = self
            .images
            .iter()
            .map(|of| of.layout.num_embeddings as usize);
        let (found, needed) = (found.count(), needed.sum());
        (found == needed)
            .then_some(())
            .ok_or(ValidationError::ImageTokens { found, needed })
    }

    pub async fn embed(&self, prompt: &[u32]) -> Result<Arc<[EmbeddedRun]>, RequestError> {
        self.vision.embed(&self.images, prompt).await
    }

    pub fn is_empty(&self) -> bool {
        self.images.is_empty()
    }

    /// The texts around the marks. The marks' images are added to `placed`.
    fn split<'a>(&self, text: &'a str, placed: &mut Self) -> Vec<&'a str> {
        let mut pieces = Vec::from_iter(text.split(&self.prefix));
        for piece in &mut pieces[1..] {
            let (index, rest) = piece.split_once(MARK_EDGE).expect("a mark is never cut");
            let index: usize = index.parse().expect("only `mark` knows the prefix");
            placed.images.extend(self.marked[index].clone());
            *piece = rest;
        }
        pieces
    }

    fn join(&self, pieces: &[&str]) -> String {
        pieces.join(&self.vision.model.marked_placeholder)
    }
}

/// The texts, with an image between each two.
fn parts(pieces: &[&str]) -> Value {
    let both = pieces.iter().flat_map(|text| {
        let text = (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        [Some(json!({"type": "image"})), text]
    });
    both.skip(1).flatten().collect()
}
