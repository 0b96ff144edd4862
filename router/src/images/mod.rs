//! Images, from a URL in a request to embeddings that the scheduler sends with the prompt.
//!
//! The first shard decodes an image and runs the vision tower, but keeps nothing. The results stay
//! here, under the file's SHA-256, so preemption, recovery and later turns never need the tower.

mod cache;
mod fetch;
mod placement;
mod request;
mod source;

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use metrics::counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use crate::engine::{Engine, MAX_OUTAGE, RECONNECT_INTERVAL};
use crate::error::RequestError;
use crate::scheduler::{CRASHES_BEFORE_ISOLATION, Digest, EmbeddedRun};
use crate::shards::{ShardError, Shards};
use crate::{Args, pb};
use cache::ImageCache;
use fetch::Fetcher;
pub use placement::LoadedImages;
pub use request::{MARK_EDGE, RequestImages};
use source::Source;

/// The files of all requests that have not yet been queued. A request beyond it gets a 429.
const FILE_BYTES: usize = 1 << 30;
/// The embeddings of all queued and running requests. A request beyond it waits.
const HELD_EMBEDDING_BYTES: usize = 1 << 30;
const CACHED_EMBEDDING_BYTES: u64 = 1 << 30;
const CACHED_LAYOUT_BYTES: u64 = 16 << 20;

/// A file that the model can take.
pub struct Image {
    digest: Digest,
    file: Bytes,
    layout: Arc<pb::ImageLayout>,
    _held: OwnedSemaphorePermit,
}

/// Why an image was not loaded.
#[derive(Clone)]
enum Failure {
    /// The cause and the remedy, for an image that is the client's to mend.
    Refused(String),
    Overloaded,
    Shard(String),
}

pub struct Vision {
    model: pb::Vision,
    pub max_images: usize,
    pub max_bytes: usize,
    max_pixels: u64,
    fetcher: Fetcher,
    shards: Shards,
    engine: Engine,
    layouts: ImageCache<Arc<pb::ImageLayout>>,
    embeddings: ImageCache<Bytes>,
    /// The shard has one thread for each of the two calls. These queue the images in fair order.
    describing: Semaphore,
    encoding: Semaphore,
    file_bytes: Arc<Semaphore>,
    embedding_bytes: Arc<Semaphore>,
}

impl Vision {
    pub fn new(args: &Args, model: pb::Vision, shards: Shards, engine: Engine) -> Self {
        Self {
            model,
            max_images: args.max_images.get(),
            max_bytes: args.max_image_bytes.get().min(FILE_BYTES),
            max_pixels: args.max_image_pixels.get(),
            fetcher: Fetcher::new(&args.allowed_media_domains),
            shards,
            engine,
            layouts: cache::with_capacity(CACHED_LAYOUT_BYTES),
            embeddings: cache::with_capacity(CACHED_EMBEDDING_BYTES),
            describing: Semaphore::new(1),
            encoding: Semaphore::new(1),
            file_bytes: Arc::new(Semaphore::new(FILE_BYTES)),
            embedding_bytes: Arc::new(Semaphore::new(HELD_EMBEDDING_BYTES)),
        }
    }

    async fn load(&self, source: Source) -> Result<Image, Failure> {
        let hold = |bytes: usize| {
            let permit = Arc::clone(&self.file_bytes).try_acquire_many_owned(bytes as u32);
            permit.map_err(|_| Failure::Overloaded)
        };
        let (digest, file) = match source {
            Source::File(digest, file) => (digest, file),
            Source::Url(url) => {
                let _most = hold(self.max_bytes)?;
                let file = self.fetcher.get(url, self.max_bytes).await;
                let file = file.map_err(Failure::Refused)?;
                let hashed = tokio::task::spawn_blocking(|| (Digest::of(&file), file)).await;
                hashed.map_err(|panic| Failure::Shard(panic.to_string()))?
            }
        };
        let _held = hold(file.len())?;
        let describe = async {
            let _turn = self.describing.acquire().await;
            let call = || self.shards.describe_image(self.request_for(&file));
            match self.despite_crashes(call).await.map_err(Failure::Shard)? {
                layout if layout.refusal.is_empty() => Ok(Arc::new(layout)),
                layout => Err(Failure::Refused(layout.refusal)),
            }
        };
        let layout = self.layouts.get_or_insert_async(&digest, describe).await?;
        Ok(Image {
            digest,
            file,
            layout,
            _held,
        })
    }

    /// Encodes the images that the cache lacks. `prompt` has passed [`LoadedImages::check_ids`].
    async fn embed(
        &self,
        images: &[Arc<Image>],
        prompt: &[u32],
    ) -> Result<Arc<[EmbeddedRun]>, RequestError> {
        let row_bytes = self.model.embedding_size as usize * size_of::<f32>();
        let bytes_of = |image: &Arc<Image>| image.layout.num_embeddings as usize * row_bytes;
        let bytes = (images.iter().map(bytes_of).sum::<usize>()).min(HELD_EMBEDDING_BYTES);
        let held = Arc::clone(&self.embedding_bytes).acquire_many_owned(bytes as u32);
        let held = Arc::new(held.await.expect("the semaphore is never closed"));

        let mut positions = (0..prompt.len()).filter(|&at| prompt[at] == self.model.token_id);
        let mut runs = Vec::new();
        for image in images {
            let values = self.embeddings_of(image, bytes_of(image)).await;
            let values = values.map_err(RequestError::Generation)?;
            let mut values = Bytes::from_owner(Held(values, Arc::clone(&held)));
            let own = Vec::from_iter((&mut positions).take(image.layout.num_embeddings as usize));
            runs.extend(own.chunk_by(|a, b| a + 1 == *b).map(|run| EmbeddedRun {
                positions: run[0]..run[0] + run.len(),
                values: values.split_to(run.len() * row_bytes),
                digest: image.digest,
                grid_width: image.layout.grid_width,
                is_image: true,
                is_indivisible: self.model.max_run_tokens > 0,
            }));
        }
        Ok(runs.into())
    }

    async fn embeddings_of(&self, image: &Image, num_bytes: usize) -> Result<Bytes, String> {
        let mut outcome = "cached";
        let encode = async {
            outcome = "encoded";
            let _turn = self.encoding.acquire().await;
            let call = || self.shards.encode_image(self.request_for(&image.file));
            match self.despite_crashes(call).await? {
                encoded if !encoded.failure.is_empty() => Err(encoded.failure),
                encoded if encoded.values.len() == num_bytes => Ok(encoded.values),
                _ => Err(
                    "the vision tower does not suit the settings of the image processor; \
                          check --mm-processor-kwargs and the model's files"
                        .to_owned(),
                ),
            }
        };
        let values = (self.embeddings.get_or_insert_async(&image.digest, encode)).await?;
        counter!("shardline_images", "outcome" => outcome).increment(1);
        Ok(values)
    }

    fn request_for(&self, file: &Bytes) -> pb::ImageRequest {
        pb::ImageRequest {
            file: file.clone(),
            max_pixels: self.max_pixels,
        }
    }

    /// Repeats a call once lost shards are back, unless it may be what keeps crashing them.
    async fn despite_crashes<T, F>(&self, call: impl Fn() -> F) -> Result<T, String>
    where
        F: Future<Output = Result<T, ShardError>>,
    {
        for _ in 0..=CRASHES_BEFORE_ISOLATION {
            let began = Instant::now();
            while !self.engine.is_healthy().await {
                if began.elapsed() > MAX_OUTAGE || !self.engine.may_recover() {
                    return Err("the model is not running".to_owned());
                }
                sleep(RECONNECT_INTERVAL).await;
            }
            match call().await {
                Err(ShardError::Disconnected) => {}
                outcome => return outcome.map_err(|error| error.to_string()),
            }
        }
        Err(format!(
            "the model failed {} times while reading an image of this request, which was given up \
             to protect the others",
            CRASHES_BEFORE_ISOLATION + 1
        ))
    }
}

/// Embeddings that count against [`HELD_EMBEDDING_BYTES`] until their request has ended.
struct Held(
    Bytes,
    #[expect(dead_code, reason = "it is only dropped")] Arc<OwnedSemaphorePermit>,
);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
