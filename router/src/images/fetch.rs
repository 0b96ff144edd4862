//! Downloads images, and only from the hosts that the operator has listed.

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Url};

use super::source::too_large;

/// For the whole download, with its redirects.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
const SEND_DATA: &str = "send the file in a data: URL";

pub struct Fetcher {
    hosts: Arc<[String]>,
    /// It is made at the first download, since it reads the system's certificates.
    client: OnceLock<Result<Client, String>>,
}

impl Fetcher {
    pub fn new(hosts: &[String]) -> Self {
        Self {
            hosts: hosts.into(),
            client: OnceLock::new(),
        }
    }

    /// The URL, if it may be fetched. An error is the cause and the remedy, here and in `get`.
    pub fn check(&self, url: &str) -> Result<Url, String> {
        let url = Url::parse(url).map_err(|_| format!("its URL is not valid; {SEND_DATA}"))?;
        check_host(&self.hosts, &url).map(|()| url)
    }

    pub async fn get(&self, url: Url, max_bytes: usize) -> Result<Bytes, String> {
        let client = self.client.get_or_init(|| self.client().map_err(explain));
        let sent = client.as_ref()?.get(url).send().await;
        let mut response = sent.map_err(explain)?;
        if !response.status().is_success() {
            let status = response.status();
            return Err(format!("its host answered {status}; {SEND_DATA}"));
        }
        if response.content_length() > Some(max_bytes as u64) {
            return Err(too_large(max_bytes));
        }
        let mut file = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(explain)? {
            if file.len() + chunk.len() > max_bytes {
                return Err(too_large(max_bytes));
            }
            file.extend_from_slice(&chunk);
        }
        Ok(file.into())
    }

    fn client(&self) -> reqwest::Result<Client> {
        #[expect(deprecated, reason = "the other provider takes minutes to compile")]
        let provider = rustls::crypto::ring::default_provider();
        provider.install_default().ok();
        let hosts = Arc::clone(&self.hosts);
        let follow = move |attempt: Attempt| match check_host(&hosts, attempt.url()) {
            Err(refusal) => attempt.error(format!("after a redirect, {refusal}")),
            Ok(()) if attempt.previous().len() > MAX_REDIRECTS => attempt.error(format!(
                "its URL redirects more than {MAX_REDIRECTS} times; {SEND_DATA}"
            )),
            Ok(()) => attempt.follow(),
        };
        Client::builder()
            .redirect(Policy::custom(follow))
            .referer(false)
            .timeout(TIMEOUT)
            .user_agent(concat!("shardline/", env!("CARGO_PKG_VERSION")))
            .build()
    }
}

/// An entry without a port allows only the scheme's own.
fn check_host(hosts: &[String], url: &Url) -> Result<(), String> {
    let host = url
        .host_str()
        .filter(|_| matches!(url.scheme(), "http" | "https"));
    let host = host.ok_or_else(|| format!("its URL is not data:, http: or https:; {SEND_DATA}"))?;
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let shortest = if url.port().is_some() {
        &with_port
    } else {
        host
    };
    let is_it = |entry: &String| [shortest, &with_port].contains(&&*entry.to_lowercase());
    if hosts.iter().any(is_it) {
        return Ok(());
    }
    Err(format!(
        "the server may not fetch from {shortest}; {SEND_DATA}, or add that host to \
         --allowed-media-domains"
    ))
}

/// The URL is left out, since a signed one is a secret.
fn explain(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("its download took more than {TIMEOUT:?}; {SEND_DATA}");
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&of| of.source());
    let cause = causes.last().expect("the error itself is first");
    match error.is_redirect() {
        true => cause.to_string(),
        false => format!("its download failed ({cause}); {SEND_DATA}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_host_and_port_pass() {
        let fetcher = Fetcher::new(&["Images.test", "cdn.test:443", "[::1]:81"].map(str::to_owned));
        let allowed = [
            "http://images.test/a.png",
            "HTTPS://IMAGES.test:443/a",
            "https://cdn.test/a",
            "http://[::1]:81/a",
        ];
        let refused = [
            "http://images.test:8080/a",
            "http://images.test.other.test/a",
            "http://sub.images.test/a",
            "http://images.test@other.test/a",
            "http://other.test\\@images.test/a",
            "http://cdn.test/a",
            "ftp://images.test/a",
            "file:///a.png",
            "a.png",
        ];
        (allowed.iter()).for_each(|url| assert!(fetcher.check(url).is_ok(), "{url}"));
        (refused.iter()).for_each(|url| assert!(fetcher.check(url).is_err(), "{url}"));
    }
}
