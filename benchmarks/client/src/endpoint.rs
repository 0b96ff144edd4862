//! Requests to `/v1/completions`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use indicatif::ProgressBar;
use serde_json::json;

use crate::args::Args;
use crate::reply::{Reply, ReplyReader};
use crate::workload::Workload;

enum Transport {
    /// Plain HTTP has its own client, so that it works on a machine without root certificates.
    Plain(Client<HttpConnector, String>),
    Tls(Client<HttpsConnector<HttpConnector>, String>),
}

pub struct Endpoint {
    transport: Transport,
    uri: Uri,
    authorization: Option<HeaderValue>,
    model: Option<String>,
    vocab_size: u32,
    timeout: Duration,
}

impl Endpoint {
    pub fn new(args: &Args) -> Result<Self> {
        let uri = completions_uri(&args.url)?;
        let authorization = (args.api_key.as_ref())
            .map(|key| HeaderValue::try_from(format!("Bearer {key}")))
            .transpose()
            .context("--api-key has characters that a header cannot hold")?;
        Ok(Self {
            transport: Transport::new(&uri)?,
            uri,
            authorization,
            model: args.model.clone(),
            vocab_size: args.vocab_size,
            timeout: Duration::from_secs(args.timeout.into()),
        })
    }

    /// The generator has no fixed seed, since a server may have cached an earlier run's prompts.
    pub fn random_tokens(&self, count: usize) -> Vec<u32> {
        (0..count)
            .map(|_| fastrand::u32(..self.vocab_size))
            .collect()
    }

    /// Sends one request of the workload's lengths, and reads its stream to the end.
    pub async fn complete(
        &self,
        workload: Workload,
        shared: &[u32],
        progress: &ProgressBar,
    ) -> Result<Reply> {
        let request = self.request(workload, shared)?;
        let mut reader = ReplyReader::new(Instant::now());
        let exchange = async {
            let mut body = self.send(request).await?;
            while let Some(frame) = body.frame().await {
                if let Some(bytes) = frame.context("the stream broke off")?.data_ref() {
                    progress.inc(reader.feed(bytes, Instant::now())? as u64);
                }
            }
            anyhow::Ok(())
        };
        let Ok(outcome) = tokio::time::timeout(self.timeout, exchange).await else {
            bail!("a request took over {:?}; raise --timeout", self.timeout);
        };
        outcome?;
        reader.finish(workload.input_tokens, workload.output_tokens)
    }

    fn request(&self, workload: Workload, shared: &[u32]) -> Result<Request<String>> {
        let suffix = self.random_tokens(workload.input_tokens - shared.len());
        let prompt = [shared, &suffix].concat();
        let mut body = json!({
            "prompt": prompt,
            "max_tokens": workload.output_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if let Some(model) = &self.model {
            body["model"] = json!(model);
        }
        let mut request = Request::post(&self.uri).header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        Ok(request.body(body.to_string())?)
    }

    async fn send(&self, request: Request<String>) -> Result<Incoming> {
        let response = match &self.transport {
            Transport::Plain(client) => client.request(request),
            Transport::Tls(client) => client.request(request),
        };
        let response = (response.await)
            .with_context(|| format!("no answer from {}; check --url", self.uri))?;
        if !response.status().is_success() {
            bail!("{} answered {}", self.uri, describe_error(response).await?);
        }
        Ok(response.into_body())
    }
}

impl Transport {
    fn new(uri: &Uri) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let builder = Client::builder(TokioExecutor::new());
        if uri.scheme_str() == Some("http") {
            return Ok(Self::Plain(builder.build(tcp)));
        }
        tcp.enforce_http(false);
        // ring lacks post-quantum key exchange, but builds in a fraction of the time of AWS-LC.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = HttpsConnectorBuilder::new()
            .with_provider_and_native_roots(provider)
            .context("found no root certificates; install them or set SSL_CERT_FILE")?
            .https_only()
            .enable_http1()
            .wrap_connector(tcp);
        Ok(Self::Tls(builder.build(tls)))
    }
}

fn completions_uri(url: &str) -> Result<Uri> {
    let advice = || format!("--url is {url:?}; give one like http://localhost:3000");
    let base = url.trim_end_matches('/');
    let base = (base.strip_suffix("/v1/completions"))
        .or_else(|| base.strip_suffix("/v1"))
        .unwrap_or(base);
    let uri = Uri::try_from(format!("{base}/v1/completions")).with_context(advice)?;
    let is_web = matches!(uri.scheme_str(), Some("http" | "https"));
    ensure!(is_web && !url.contains(['?', '#']), advice());
    Ok(uri)
}

async fn describe_error(response: Response<Incoming>) -> Result<String> {
    let status = response.status();
    let remedy = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => " (check --api-key)",
        StatusCode::NOT_FOUND => " (check --url and --model)",
        StatusCode::TOO_MANY_REQUESTS => " (lower --concurrency)",
        _ => "",
    };
    let body = response.into_body().collect().await?.to_bytes();
    let body = String::from_utf8_lossy(&body);
    Ok(format!("{status}{remedy}: {:.500}", body.trim()))
}
