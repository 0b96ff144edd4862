//! The playground at `/ui`. Its files are built in, and need no API key: the page asks for it.
//!
//! Every address in them is relative, so that the page works behind a proxy's path prefix.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::Redirect;
use axum::routing::get;

pub const PATH: &str = "/ui";

/// The page loads only from this server, and Trusted Types forbid turning any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; \
                      trusted-types 'none'";

const SCRIPT: &str = "text/javascript";

/// The path below [`PATH`], the media type and the text.
const FILES: [(&str, &str, &str); 15] = [
    ("", "text/html", include_str!("index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/style.css", "text/css", include_str!("style.css")),
    ("/main.js", SCRIPT, include_str!("main.js")),
    ("/answer.js", SCRIPT, include_str!("answer.js")),
    ("/api.js", SCRIPT, include_str!("api.js")),
    ("/attachments.js", SCRIPT, include_str!("attachments.js")),
    ("/clipboard.js", SCRIPT, include_str!("clipboard.js")),
    ("/curl.js", SCRIPT, include_str!("curl.js")),
    ("/image.js", SCRIPT, include_str!("image.js")),
    ("/pieces.js", SCRIPT, include_str!("pieces.js")),
    ("/prose.js", SCRIPT, include_str!("prose.js")),
    ("/settings.js", SCRIPT, include_str!("settings.js")),
    ("/thought.js", SCRIPT, include_str!("thought.js")),
    ("/tokens.js", SCRIPT, include_str!("tokens.js")),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let without_slash = Redirect::temporary(&format!("..{PATH}"));
    let mut routes = Router::new().route(&format!("{PATH}/"), get(without_slash));
    for (path, media_type, text) in FILES {
        let headers = [
            (CONTENT_TYPE, format!("{media_type}; charset=utf-8")),
            (CONTENT_SECURITY_POLICY, POLICY.to_owned()),
            (X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
            // A browser must not mix cached files with those of a newer release.
            (CACHE_CONTROL, "no-cache".to_owned()),
        ];
        routes = routes.route(&format!("{PATH}{path}"), get((headers, text)));
    }
    routes
}
