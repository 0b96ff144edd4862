//! `POST /v1/rerank` and `POST /v2/rerank`, as Cohere's and Jina's clients send them.

use std::num::NonZeroUsize;

use axum::response::Response;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::engine::EncoderInput;
use crate::error::ValidationError;
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::guarded_body::keep_until_sent;
use crate::http::reply::Reply;
use crate::http::unknown_fields::{fields_of, log_unknown_fields};
use crate::http::{App, Log, State};
use crate::pooling::Permit;

pub const PATH: &str = "/v1/rerank";
pub const PATH_V2: &str = "/v2/rerank";
/// These cannot change an answer.
const IGNORED: &[&str] = &["model", "priority", "user"];

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({
    "query": "Where do penguins live?",
    "documents": ["Penguins breed in Antarctica.", "Pens run out of ink."],
})))]
pub struct RerankRequest {
    query: Document,
    documents: Vec<Document>,
    /// Returns only this many of the best documents.
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_n: Option<NonZeroUsize>,
    /// Whether each result has its document. By default it has under `/v1`, and not under `/v2`.
    return_documents: Option<bool>,
    /// Gives the model's logits as the scores, and not their sigmoids.
    raw_scores: Option<bool>,
    /// Cuts each document to this many tokens, and the pair further if it is still too long.
    #[schema(value_type = Option<usize>, minimum = 1)]
    max_tokens_per_doc: Option<NonZeroUsize>,
    /// Cuts a pair that is too long, which is otherwise refused.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    /// Cuts each pair to this many tokens, or with -1 to the server's limit.
    truncate_prompt_tokens: Option<i64>,
    /// Refused unless it is `["text"]`.
    rank_fields: Option<Vec<String>>,
    /// Refused: a document is never split.
    #[schema(value_type = Option<serde_json::Value>)]
    max_chunks_per_doc: Option<IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with `text`")]
#[schema(as = RerankDocument)]
enum Document {
    Text(String),
    Object(DocumentText),
}

#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = RerankDocumentText)]
struct DocumentText {
    text: String,
}

impl Document {
    fn into_text(self) -> String {
        let (Self::Text(text) | Self::Object(DocumentText { text })) = self;
        text
    }
}

#[derive(Serialize, ToSchema)]
struct Ranking<'a> {
    id: String,
    model: &'a str,
    /// The most relevant comes first, and the earlier of two equal ones.
    results: Vec<RankedDocument>,
    usage: RerankUsage,
}

#[derive(Serialize, ToSchema)]
struct RankedDocument {
    /// The document's place in the request.
    index: usize,
    relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<DocumentText>,
}

#[derive(Serialize, ToSchema)]
struct RerankUsage {
    total_tokens: usize,
}

struct Prepared {
    pairs: Vec<EncoderInput>,
    /// It is empty unless they are to be returned.
    documents: Vec<String>,
    characters: usize,
    top_n: usize,
    raw_scores: bool,
    permit: Permit,
}

/// Order documents by their relevance to a query
#[utoipa::path(
    post, path = "/v1/rerank", tag = "Embeddings and reranking", request_body = RerankRequest,
    responses((status = 200, description = "The documents' scores", body = Ranking)),
)]
pub(super) async fn rerank(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(app, log, body, PATH).await
}

/// The same as `/v1/rerank`, for Cohere's second client
#[utoipa::path(
    post, path = "/v2/rerank", tag = "Embeddings and reranking", request_body = RerankRequest,
    responses((status = 200, description = "The documents' scores", body = Ranking)),
)]
pub(super) async fn rerank_v2(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(app, log, body, PATH_V2).await
}

async fn respond(
    app: State,
    log: Log,
    body: Body,
    path: &'static str,
) -> Result<Response, ApiError> {
    let mut prepared = (body.process(&app, move |app, json| prepare(app, json, path))).await?;
    let (logits, usage) = app.pooler().encode(prepared.pairs, &log).await?;
    // The logits decide, since the sigmoids of two large ones may be equal.
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let ranked = |index: usize| RankedDocument {
        index,
        relevance_score: match (f64::from(logits[index]), prepared.raw_scores) {
            (logit, true) => logit,
            (logit, false) => (1.0 + (-logit).exp()).recip(),
        },
        document: (prepared.documents.get_mut(index).map(std::mem::take))
            .map(|text| DocumentText { text }),
    };
    let ranking = Ranking {
        id: format!("rerank-{:032x}", fastrand::u128(..)),
        model: &app.model_name,
        results: order.into_iter().take(prepared.top_n).map(ranked).collect(),
        usage: RerankUsage {
            total_tokens: usage.prompt_tokens,
        },
    };
    let response = Reply::new(&app, prepared.characters).json(&[usage], ranking);
    Ok(keep_until_sent(response, prepared.permit))
}

fn prepare(app: &App, json: &RawValue, path: &str) -> Result<Prepared, ApiError> {
    let (pooler, request) = (app.pooler(), parse::<RerankRequest>(json)?);
    log_unknown_fields(path, json, &[fields_of::<RerankRequest>(), IGNORED]);
    if request.rank_fields.is_some_and(|fields| fields != ["text"]) {
        return Err(ValidationError::Unsupported("`rank_fields` other than `text`").into());
    }
    if request.max_chunks_per_doc.is_some() {
        return Err(ValidationError::Unsupported("`max_chunks_per_doc`").into());
    }
    let truncate = (request.truncate).or(request.max_tokens_per_doc.map(|_| true));
    let length = pooler.length(truncate, request.truncate_prompt_tokens)?;
    let permit = pooler.admit("documents", request.documents.len())?;

    let (query, limit) = (
        request.query.into_text(),
        app.generator.limits.max_input_tokens,
    );
    let query_ids = pooler.first_tokens(pooler.prompt(None)?, &query, limit)?;
    let mut documents = Vec::from_iter(request.documents.into_iter().map(Document::into_text));
    let pair = |(index, document): (usize, &String)| {
        let mut ids = pooler.first_tokens("", document, limit)?;
        ids.truncate(
            request
                .max_tokens_per_doc
                .map_or(usize::MAX, NonZeroUsize::get),
        );
        let name = || format!("`documents[{index}]` with the query");
        pooler.pair(&query_ids, &ids, length, name)
    };
    let pairs = documents
        .iter()
        .enumerate()
        .map(pair)
        .collect::<Result<_, _>>()?;
    let characters = (documents.iter().chain([&query])).map(|text| text.chars().count());
    let characters = characters.sum();
    if !request.return_documents.unwrap_or(path == PATH) {
        documents.clear();
    }
    Ok(Prepared {
        pairs,
        documents,
        characters,
        top_n: request.top_n.map_or(usize::MAX, NonZeroUsize::get),
        raw_scores: request.raw_scores.unwrap_or(false),
        permit,
    })
}
