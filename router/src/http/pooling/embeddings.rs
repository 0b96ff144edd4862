//! `POST /v1/embeddings`.

use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::engine::EncoderInput;
use crate::error::{RequestError, ValidationError};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::guarded_body::keep_until_sent;
use crate::http::reply::Reply;
use crate::http::unknown_fields::{fields_of, log_unknown_fields};
use crate::http::{App, Log, State};
use crate::pooling::Permit;

pub const PATH: &str = "/v1/embeddings";
/// These cannot change an answer.
const IGNORED: &[&str] = &["model", "user"];

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"input": ["A cat sleeps.", "A kitten naps."]})))]
pub struct EmbeddingRequest {
    input: Inputs,
    encoding_format: Option<Encoding>,
    /// Keeps only the first values of each vector, which suits a model that was trained for it.
    dimensions: Option<usize>,
    /// Names one of the model's sentence-transformers prompts, which goes before each text.
    prompt_name: Option<String>,
    /// Cuts an input that is too long, which is otherwise refused.
    truncate: Option<bool>,
    /// Cuts each input to this many tokens, or with -1 to the server's limit.
    truncate_prompt_tokens: Option<i64>,
}

/// Token ids must include the special tokens that the model's tokenizer adds.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, a list of token ids, or a list of either"
)]
#[schema(as = EmbeddingInputs)]
enum Inputs {
    Text(String),
    Texts(Vec<String>),
    TokenIds(Vec<u32>),
    TokenIdLists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = EmbeddingEncoding)]
enum Encoding {
    #[default]
    Float,
    /// The bytes of little-endian float32 values.
    Base64,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingList<'a> {
    object: &'static str,
    data: Vec<Embedding<'a>>,
    model: &'a str,
    usage: EmbeddingUsage,
}

#[derive(Serialize, ToSchema)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = EmbeddingVector)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize, ToSchema)]
struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

struct Prepared {
    inputs: Vec<EncoderInput>,
    characters: usize,
    dimensions: usize,
    encoding: Encoding,
    permit: Permit,
}

/// Turn texts into vectors
#[utoipa::path(
    post, path = "/v1/embeddings", tag = "Embeddings and reranking", request_body = EmbeddingRequest,
    responses((status = 200, description = "A vector for each input", body = EmbeddingList)),
)]
pub(super) async fn embeddings(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    let prepared = body.process(&app, prepare).await?;
    let (mut values, usage) = app.pooler().encode(prepared.inputs, &log).await?;
    // Writing millions of numbers would stall the event loop.
    let pool = app.workers.for_size(size_of_val(&*values)).clone();
    let written = pool.run(move || {
        let model = &app.pooler().model;
        let vectors = values.chunks_mut(model.dimensions as usize);
        let data = vectors.enumerate().map(|(index, vector)| {
            let vector = &mut vector[..prepared.dimensions];
            if model.normalizes {
                normalize(vector);
            }
            Embedding {
                object: "embedding",
                index,
                embedding: prepared.encoding.of(vector),
            }
        });
        let list = EmbeddingList {
            object: "list",
            data: data.collect(),
            model: &app.model_name,
            usage: EmbeddingUsage {
                prompt_tokens: usage.prompt_tokens,
                total_tokens: usage.prompt_tokens,
            },
        };
        let response = Reply::new(&app, prepared.characters).json(&[usage], list);
        keep_until_sent(response, prepared.permit)
    });
    Ok(written.await.map_err(RequestError::from)?)
}

fn prepare(app: &App, json: &RawValue) -> Result<Prepared, ApiError> {
    let (pooler, request) = (app.pooler(), parse::<EmbeddingRequest>(json)?);
    log_unknown_fields(PATH, json, &[fields_of::<EmbeddingRequest>(), IGNORED]);
    let max = pooler.model.dimensions as usize;
    let dimensions = request.dimensions.unwrap_or(max);
    if !(1..=max).contains(&dimensions) {
        return Err(ValidationError::Dimensions(max).into());
    }
    let length = pooler.length(request.truncate, request.truncate_prompt_tokens)?;
    let prompt = pooler.prompt(request.prompt_name.as_deref())?;
    let (texts, id_lists) = match request.input {
        Inputs::Text(text) => (vec![text], Vec::new()),
        Inputs::Texts(texts) => (texts, Vec::new()),
        Inputs::TokenIds(ids) => (Vec::new(), vec![ids]),
        Inputs::TokenIdLists(lists) => (Vec::new(), lists),
    };
    if request.prompt_name.is_some() && !id_lists.is_empty() {
        return Err(ValidationError::Unsupported("`prompt_name` with token ids").into());
    }

    let permit = pooler.admit("input", texts.len() + id_lists.len())?;
    let name = |index| move || format!("`input[{index}]`");
    let of_texts = (texts.iter().enumerate())
        .map(|(index, text)| pooler.text(prompt, text, length, name(index)));
    let of_ids = (id_lists.into_iter().enumerate())
        .map(|(index, ids)| pooler.token_ids(ids, length, name(index)));
    Ok(Prepared {
        inputs: of_texts.chain(of_ids).collect::<Result<_, _>>()?,
        characters: texts.iter().map(|text| text.chars().count()).sum(),
        dimensions,
        encoding: request.encoding_format.unwrap_or_default(),
        permit,
    })
}

/// A vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let squares = vector.iter().map(|&value| f64::from(value).powi(2));
    let length = squares.sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    for value in vector {
        *value = (f64::from(*value) / length) as f32;
    }
}

impl Encoding {
    fn of(self, vector: &[f32]) -> Vector<'_> {
        match self {
            Self::Float => Vector::Floats(vector),
            Self::Base64 => {
                let bytes = Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}
