//! What the Responses and Messages APIs share. Each takes a history as a list of typed pieces, and
//! gives one answer, as named server-sent events or as the object that those events build.

mod history;
mod respond;
#[cfg(test)]
pub mod testing;

use text_generation_common::ApiDialect;

use super::App;
use super::openai::{CommonParameters, ResponseOptions};
use crate::error::ValidationError;
use crate::generation::Parameters;
pub use history::{ASSISTANTS_IMAGE, History, TextOr, note_detail, omitted, or_note, seal, unseal};
pub use respond::{Encoder, Pending};

/// No client of these APIs expects TGI's defaults or limits, so OpenAI's apply in either dialect.
pub fn split_common(
    app: &App,
    common: CommonParameters,
) -> Result<(Parameters, ResponseOptions), ValidationError> {
    let model = common.model().map(str::to_owned);
    let (mut parameters, options) = common.split(app, model, 1)?;
    parameters.dialect = Some(ApiDialect::OpenAi);
    Ok((parameters, options))
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}
