//! The blocks that quote a text. The model reads what each says about the text, and then the text.

use serde::Deserialize;
use utoipa::ToSchema;

use super::content::{ResultBlock, result_text};
use crate::error::ValidationError;
use crate::http::agents::TextOr;
use crate::images::RequestImages;

#[derive(Deserialize, ToSchema)]
pub struct Document {
    title: Option<String>,
    context: Option<String>,
    /// The model can read the types `text` and `content`.
    #[schema(value_type = Object)]
    source: Source,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Source {
    Text {
        data: String,
    },
    Content {
        content: TextOr<ResultBlock>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize, ToSchema)]
pub struct SearchResult {
    title: Option<String>,
    source: Option<String>,
    #[schema(value_type = Vec<Object>)]
    content: TextOr<ResultBlock>,
}

impl Document {
    /// Returns `None` if the document is not plain text.
    pub fn into_text(self, images: &RequestImages) -> Result<Option<String>, ValidationError> {
        let text = match self.source {
            Source::Text { data } => data,
            Source::Content { content } => result_text(content, images)?,
            Source::Other => return Ok(None),
        };
        Ok(Some(lines([self.title, self.context, Some(text)])))
    }
}

impl SearchResult {
    pub fn into_text(self, images: &RequestImages) -> Result<String, ValidationError> {
        let text = result_text(self.content, images)?;
        Ok(lines([self.title, self.source, Some(text)]))
    }
}

fn lines(texts: [Option<String>; 3]) -> String {
    Vec::from_iter(texts.into_iter().flatten()).join("\n")
}
