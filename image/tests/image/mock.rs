//! A registry that serves one layout, for tests to put faults into.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use turnstile_image::testing::{Certificates, Request, Response, Server};

use crate::workspace::{Workspace, blob_path, index_entries, manifest, sample};

/// The image `sample(1)`, under every name.
#[derive(Clone)]
pub struct Mock {
    layout: PathBuf,
    pub id: String,
    /// The digest of the lower, large, layer.
    pub large_layer: String,
}

impl Mock {
    pub fn new(workspace: &Workspace) -> Self {
        let layout = workspace.path("served");
        let id = sample(1).write_layout(&layout);
        let large_layer = manifest(&layout)["layers"][0]["digest"].as_str().unwrap().into();
        Self { layout, id, large_layer }
    }

    /// Serves through `handler`, which also gets how often the same target was asked for before.
    pub fn serve(
        &self,
        certificates: Option<&Certificates>,
        handler: impl Fn(&Mock, &Request, usize) -> Response + Send + Sync + 'static,
    ) -> Server {
        let mock = self.clone();
        let counts = Mutex::new(HashMap::<String, usize>::new());
        Server::start(certificates, move |request| {
            let mut counts = counts.lock().unwrap();
            let count = counts.entry(request.target.clone()).or_default();
            *count += 1;
            handler(&mock, request, *count - 1)
        })
    }

    pub fn serve_faultless(&self, certificates: Option<&Certificates>) -> Server {
        self.serve(certificates, |mock, request, _| mock.answer(request))
    }

    pub fn is_large_layer(&self, request: &Request) -> bool {
        request.target.contains(&self.large_layer)
    }

    /// The whole of what `request` asks for.
    pub fn content(&self, request: &Request) -> Vec<u8> {
        let descriptor = match request.target.split_once("sha256:") {
            Some((_, rest)) => serde_json::json!({"digest": format!("sha256:{}", &rest[..64])}),
            None => index_entries(&self.layout).remove(0),
        };
        fs::read(blob_path(&self.layout, &descriptor)).unwrap()
    }

    pub fn answer(&self, request: &Request) -> Response {
        let content = self.content(request);
        let Some(range) = request.header("range") else {
            return Response::new(200, content);
        };
        let start: usize = range["bytes=".len()..].trim_end_matches('-').parse().unwrap();
        let range = format!("bytes {start}-{}/{}", content.len() - 1, content.len());
        Response::new(206, &content[start..]).header("content-range", &range)
    }

    /// The `Range` of each request for the large layer so far, empty where there was none.
    pub fn ranges(&self, server: &Server) -> Vec<String> {
        let requests = server.requests().into_iter().filter(|request| self.is_large_layer(request));
        requests.map(|request| request.header("range").unwrap_or_default().into()).collect()
    }
}

/// The reference of an image on `server`.
pub fn reference(server: &Server) -> String {
    format!("{}/app", server.host())
}

/// Refuses `request` unless it has the login `u:p`.
pub fn demand_login(mock: &Mock, request: &Request, _: usize) -> Response {
    match request.header("authorization") {
        Some("Basic dTpw") => mock.answer(request),
        _ => Response::new(401, "").header("www-authenticate", "Basic realm=\"mock\""),
    }
}

/// Gives `workspace` the login `u:p` for `host`.
pub fn log_in(workspace: &Workspace, host: &str) {
    let config = serde_json::json!({"auths": {host: {"auth": "dTpw"}}});
    workspace.write(".docker/config.json", config.to_string());
}
