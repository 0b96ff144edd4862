//! The images of one request, while its body is read.
//!
//! Reading a body cannot wait for a download or a shard. So the first reading only collects the
//! images, and the body is read again once they are loaded. A mark stands for each in the text.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use futures_util::future::join_all;

use super::{Failure, Image, LoadedImages, Source, Vision};
use crate::error::{RequestError, ValidationError};

/// A mark begins and ends with this, which is Unicode's character for an embedded object.
pub const MARK_EDGE: char = '\u{FFFC}';

pub struct RequestImages {
    /// Or the reason why the model takes no images.
    vision: Result<Arc<Vision>, Arc<str>>,
    /// It is random, so that no text of the client's can pass for a mark.
    prefix: String,
    urls: RefCell<Vec<String>>,
    /// The first of `urls` have an outcome, and the others a source.
    outcomes: Vec<Result<Arc<Image>, Failure>>,
    sources: RefCell<Vec<Source>>,
    is_awaited: Cell<bool>,
}

impl RequestImages {
    pub fn new(vision: Result<Arc<Vision>, Arc<str>>) -> Self {
        Self {
            vision,
            prefix: format!("{MARK_EDGE}{}:", fastrand::u128(..)),
            urls: RefCell::default(),
            outcomes: Vec::new(),
            sources: RefCell::default(),
            is_awaited: Cell::new(false),
        }
    }

    /// The text that stands for an image. `url` is `None` if the client named it in another way.
    pub fn mark(&self, url: Option<&str>) -> Result<String, ValidationError> {
        let vision = self.vision.clone().map_err(ValidationError::NoVision)?;
        let url = url.ok_or(ValidationError::Missing(
            "a URL or base64 data in each image",
        ))?;
        let mut urls = self.urls.borrow_mut();
        let index = (urls.iter().position(|known| known == url)).unwrap_or(urls.len());
        if index == vision.max_images {
            return Err(ValidationError::Images(vision.max_images));
        }
        if index == urls.len() {
            let source = Source::parse(url, &vision).map_err(|cause| refusal(index, cause))?;
            self.sources.borrow_mut().push(source);
            urls.push(url.to_owned());
        }
        match self.outcomes.get(index) {
            Some(Err(Failure::Refused(cause))) => Err(refusal(index, cause.clone())),
            _ => Ok(format!("{}{index}{MARK_EDGE}", self.prefix)),
        }
    }

    /// Replaces each `![](URL)`, as TGI writes an image in a raw prompt, if the model takes images.
    pub fn mark_markdown(&self, text: String) -> Result<String, ValidationError> {
        const OPENING: &str = "![](";
        if self.vision.is_err() {
            return Ok(text);
        }
        let is_url = |(url, _): &(&str, &str)| {
            (["data:", "http://", "https://"].iter()).any(|scheme| url.starts_with(scheme))
        };
        let mut pieces = text.split(OPENING);
        let mut marked = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once(')').filter(is_url) {
                Some((url, rest)) => marked.extend([&self.mark(Some(url))?, rest]),
                None => marked.extend([OPENING, piece]),
            }
        }
        Ok(marked)
    }

    /// The images that have been marked, if any. In the first reading this fails, which ends it.
    pub fn loaded(&self) -> Result<Option<LoadedImages>, RequestError> {
        if !self.sources.borrow().is_empty() {
            self.is_awaited.set(true);
            return Err(RequestError::Incomplete);
        }
        let (Ok(vision), false) = (&self.vision, self.outcomes.is_empty()) else {
            return Ok(None);
        };
        let image = |outcome: &Result<_, Failure>| match outcome.clone() {
            Ok(image) => Ok(Some(image)),
            Err(Failure::Refused(_)) => Ok(None),
            Err(Failure::Overloaded) => Err(RequestError::Overloaded),
            Err(Failure::Shard(cause)) => Err(RequestError::Generation(cause)),
        };
        let images = self.outcomes.iter().map(image);
        Ok(Some(LoadedImages {
            vision: Arc::clone(vision),
            prefix: self.prefix.clone(),
            marked: images.collect::<Result<_, _>>()?,
            images: Vec::new(),
        }))
    }

    /// Loads the images that a reading has asked for, and returns whether there were any.
    pub async fn load_awaited(&mut self) -> bool {
        let (Ok(vision), true) = (&self.vision, self.is_awaited.take()) else {
            return false;
        };
        let loading = self.sources.take().into_iter().map(|of| vision.load(of));
        let outcomes = join_all(loading).await.into_iter();
        self.outcomes.extend(outcomes.map(|of| of.map(Arc::new)));
        true
    }
}

fn refusal(index: usize, cause: String) -> ValidationError {
    ValidationError::Image {
        number: index + 1,
        cause,
    }
}
