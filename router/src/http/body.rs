//! A request's JSON body. The event loop only receives it; a worker thread parses it.

use std::sync::Arc;

use axum::Json;
use axum::body::HttpBody;
use axum::extract::rejection::{JsonRejection, MissingJsonContentType};
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::App;
use super::connection_limit::ConnectionState;
use super::error::{ApiError, Detail};
use super::uploads::{Reservation, UnreadBody};
use crate::error::{RequestError, ValidationError};
use crate::images::RequestImages;
use crate::json::{JsonShape, MAX_JSON_ITEMS, TooManyItems, replace_lone_surrogates};

const MAX_DEPTH: usize = 100;

pub struct Body {
    bytes: Vec<u8>,
    _reservation: Reservation,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        app.uploads.check_size(request.body().size_hint().lower())?;
        if !is_json(request.headers()) {
            let rejection = JsonRejection::from(MissingJsonContentType::default());
            return Err(refusal(rejection.status(), rejection).caused_by("content_type"));
        }
        let state = request.extensions().get::<Arc<ConnectionState>>();
        let _uploading = state.map(|state| state.wait_for_client());
        let has_unread_body = request.extensions().get::<UnreadBody>().cloned();
        let (bytes, _reservation) = tokio::select! {
            biased;
            received = app.uploads.receive(request.into_body()) => received?,
            () = app.client_timeout.clone().expired() => {
                let message = "The request body did not arrive in time; send it again";
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
            }
        };
        has_unread_body.inspect(|unread| unread.clear());
        Ok(Self {
            bytes,
            _reservation,
        })
    }
}

impl Body {
    /// Runs `job` on a worker thread, if the body is JSON of a shape that is cheap to parse.
    ///
    /// The parsed body lives only inside the job, so there is at most one for each thread. The job
    /// returns a compact form that can wait in the queue: token ids, and a grammar's text.
    pub async fn process<T: Send + 'static>(
        self,
        app: &Arc<App>,
        job: impl Fn(&App, &RawValue) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        (self.process_with_images(app, move |app, json, _| job(app, json))).await
    }

    /// Like [`Self::process`]. If `job` needs images, they are loaded and it runs again.
    pub async fn process_with_images<T: Send + 'static>(
        mut self,
        app: &Arc<App>,
        mut job: impl Fn(&App, &RawValue, &RequestImages) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let _waiting = (app.waiting_bodies.try_acquire()).map_err(|_| RequestError::Overloaded)?;
        let pool = app.workers.for_size(self.bytes.len());
        let mut images = RequestImages::new(app.vision.clone());
        loop {
            let app = Arc::clone(app);
            let processed = pool.run(move || {
                let outcome = (self.take_json()).and_then(|json| {
                    let outcome = job(&app, &json, &images);
                    self.bytes = Box::<str>::from(json).into_boxed_bytes().into();
                    outcome
                });
                (self, job, images, outcome)
            });
            let outcome;
            (self, job, images, outcome) = processed.await.map_err(RequestError::from)?;
            if !images.load_awaited().await {
                return outcome;
            }
        }
    }

    fn take_json(&mut self) -> Result<Box<RawValue>, ApiError> {
        let mut bytes = std::mem::take(&mut self.bytes);
        replace_lone_surrogates(&mut bytes);
        let Json(json) = Json::<Box<RawValue>>::from_bytes(&bytes)
            .map_err(|rejection| refusal(rejection.status(), rejection).caused_by("json_syntax"))?;
        drop(bytes);
        check_shape(json.get())?;
        Ok(json)
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let given = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let media_type = given
        .and_then(|given| given.split(';').next())
        .unwrap_or_default();
    (media_type
        .trim()
        .to_ascii_lowercase()
        .strip_prefix("application/"))
    .is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
}

/// The fields that may be as long as a context or a vocabulary. They are parsed straight into
/// numbers, which take about the memory of their text.
#[derive(Default, Deserialize)]
struct NumericFields<'a> {
    #[serde(borrow)]
    prompt: Option<&'a RawValue>,
    #[serde(borrow)]
    logit_bias: Option<&'a RawValue>,
}

/// serde_json limits neither the depth of the fields that it skips nor the number of values.
fn check_shape(json: &str) -> Result<(), ValidationError> {
    let shape = JsonShape::of(json);
    if shape.depth > MAX_DEPTH {
        return Err(ValidationError::Depth(MAX_DEPTH));
    }
    if shape.items > MAX_JSON_ITEMS {
        let NumericFields { prompt, logit_bias } = serde_json::from_str(json).unwrap_or_default();
        let numeric =
            (prompt.into_iter().chain(logit_bias)).map(|of| JsonShape::of(of.get()).items);
        if shape.items - numeric.sum::<usize>() > MAX_JSON_ITEMS {
            return Err(TooManyItems("the body").into());
        }
    }
    Ok(())
}

/// Deserializes a body, or one of its Vertex AI instances. An error names the field at fault.
pub fn parse<T: DeserializeOwned>(json: &RawValue) -> Result<T, ApiError> {
    // serde would also accept an array, as the struct's fields in order.
    if !json.get().starts_with('{') {
        return Err(ValidationError::NotAnObject.into());
    }
    // The syntax is valid, so this is a 422 even where serde calls a huge number a syntax error.
    let Json(value) = Json::from_bytes(json.get().as_bytes()).map_err(|rejection| {
        let field = Detail::of_mistyped(&rejection.body_text());
        (refusal(StatusCode::UNPROCESSABLE_ENTITY, rejection).caused_by("field_type")).about(field)
    })?;
    Ok(value)
}

fn refusal(status: StatusCode, rejection: JsonRejection) -> ApiError {
    ApiError::new(status, "validation", rejection.body_text())
}
