//! Turns a stream of server-sent events into arrival times and token counts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

pub struct Reply {
    /// When each chunk of tokens came, counted from the request. There is at least one.
    pub arrivals: Vec<Duration>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub cached_tokens: usize,
}

/// The fields of an event that the benchmark needs. The rest is skipped without allocating.
#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<IgnoredAny>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<usize>,
}

pub struct ReplyReader {
    sent: Instant,
    unfinished_line: Vec<u8>,
    arrivals: Vec<Duration>,
    usage: Option<Usage>,
}

impl ReplyReader {
    pub fn new(sent: Instant) -> Self {
        Self {
            sent,
            unfinished_line: Vec::new(),
            arrivals: Vec::new(),
            usage: None,
        }
    }

    /// Takes the next bytes of the body, and returns how many chunks of tokens they completed.
    pub fn feed(&mut self, bytes: &[u8], now: Instant) -> Result<usize> {
        let before = self.arrivals.len();
        for segment in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished_line.extend_from_slice(segment);
            if segment.ends_with(b"\n") {
                if let Some(chunk) = parse(&self.unfinished_line)? {
                    self.record(chunk, now)?;
                }
                self.unfinished_line.clear();
            }
        }
        Ok(self.arrivals.len() - before)
    }

    fn record(&mut self, chunk: Chunk, now: Instant) -> Result<()> {
        if let Some(error) = chunk.error {
            bail!("the server reported an error: {error}");
        }
        if chunk.choices.is_some_and(|choices| !choices.is_empty()) {
            self.arrivals.push(now - self.sent);
        }
        self.usage = chunk.usage.or(self.usage.take());
        Ok(())
    }

    /// Fails unless the server did exactly the work that was asked for.
    pub fn finish(mut self, input_tokens: usize, output_tokens: usize) -> Result<Reply> {
        ensure!(
            !self.arrivals.is_empty(),
            "the reply had no events with tokens; the server must support `stream`"
        );
        let usage = self.usage.context(
            "the stream ended without `usage`; it was cut short, or the server does not support \
             `stream_options.include_usage`",
        )?;
        ensure!(
            usage.prompt_tokens == input_tokens,
            "the server counted {} prompt tokens, not {input_tokens}; it must take token ids as \
             they are, and have room for them",
            usage.prompt_tokens
        );
        ensure!(
            usage.completion_tokens == output_tokens,
            "the server generated {} tokens, not {output_tokens}; it must support `ignore_eos`, \
             and have room for the prompt and the reply",
            usage.completion_tokens
        );
        // Some servers send `finish_reason` in a chunk of its own, after the last token.
        self.arrivals.truncate(usage.completion_tokens);
        let details = usage.prompt_tokens_details;
        Ok(Reply {
            arrivals: self.arrivals,
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            cached_tokens: details.and_then(|d| d.cached_tokens).unwrap_or(0),
        })
    }
}

/// Completions servers put each event's JSON on one line. Other lines have no chunk.
fn parse(line: &[u8]) -> Result<Option<Chunk>> {
    match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
        None | Some(b"" | b"[DONE]") => Ok(None),
        Some(data) => serde_json::from_slice(data).with_context(|| {
            let data = String::from_utf8_lossy(data);
            format!("an event is not a completion chunk: {data:.200}")
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &str = concat!(
        ": keep-alive\n\n",
        "data: {\"choices\":[{\"text\":\"é\"}],\"usage\":null}\r\n\r\n",
        "data:{\"choices\":[{\"text\":\"b\"}]}\n\n",
        "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"length\"}]}\n\n",
        "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":2}}\n\n",
        "data: [DONE]\n\n",
    );

    #[test]
    fn a_token_arrives_with_the_end_of_its_line_however_the_body_is_cut() {
        let line_ends = [
            STREAM.find("\r\n").unwrap() + 1,
            STREAM.find("]}\n").unwrap() + 2,
        ];
        for size in 1..=STREAM.len() {
            let sent = Instant::now();
            let mut reader = ReplyReader::new(sent);
            for (second, bytes) in (0..).zip(STREAM.as_bytes().chunks(size)) {
                reader
                    .feed(bytes, sent + Duration::from_secs(second))
                    .unwrap();
            }
            let expected = line_ends.map(|end| Duration::from_secs((end / size) as u64));
            assert_eq!(reader.finish(5, 2).unwrap().arrivals, expected);
        }
    }
}
