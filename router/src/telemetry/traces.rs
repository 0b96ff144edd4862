//! OpenTelemetry traces, sent over OTLP/gRPC from other threads: no request waits for the collector.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::{info, warn};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::{Layer, Registry};

/// The longest that a collector which does not answer can delay the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

type Problem = Box<dyn std::error::Error>;

/// Sends traces until it is dropped, which flushes them.
pub struct Traces(SdkTracerProvider);

impl Traces {
    pub fn start(endpoint: &str, service_name: &str) -> Result<Self, Problem> {
        let service = Resource::builder()
            .with_service_name(service_name.to_owned())
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        // Its queue is bounded: when the collector falls behind, new spans are dropped.
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Collector::new(endpoint)?)
            .with_resource(service.build());
        Ok(Self(provider.build()))
    }

    /// Takes the router's own spans, whatever the log level, and no log lines.
    pub fn layer(&self) -> impl Layer<Registry> + use<> {
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer(env!("CARGO_PKG_NAME")))
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(|site| {
                site.is_span() && site.target().starts_with(env!("CARGO_CRATE_NAME"))
            }))
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            warn!("The last traces were not sent: {error}");
        }
    }
}

/// The exporter, with an event loop of its own and a log line when the collector goes or returns.
#[derive(Debug)]
struct Collector {
    exporter: opentelemetry_otlp::SpanExporter,
    runtime: tokio::runtime::Handle,
    is_failing: AtomicBool,
}

impl Collector {
    fn new(endpoint: &str) -> Result<Self, Problem> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let _inside = handle.enter();
        let address = endpoint.strip_prefix("http://").unwrap_or(endpoint);
        // The library's own error would quote the endpoint, and any password in it.
        let unusable = "give --otlp-endpoint as http://HOST:PORT; TLS is not supported";
        if address.contains("://") {
            return Err(unusable.into());
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder()
            .with_tonic()
            .with_endpoint(format!("http://{address}"))
            .build()
            .map_err(|_| unusable)?;
        std::thread::Builder::new()
            .name("traces".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self {
            exporter,
            runtime: handle.clone(),
            is_failing: AtomicBool::new(false),
        })
    }
}

impl SpanExporter for Collector {
    /// Runs on the batch processor's thread, which has nothing else to do.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.exporter.export(batch));
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        match (&result, was_failing) {
            (Err(error), false) => {
                warn!("Traces are being lost ({error}); check the collector and --otlp-endpoint")
            }
            (Ok(()), true) => info!("Traces reach the collector again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
