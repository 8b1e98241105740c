//! Mirrors, proxies and Docker's files of settings.
//!
//! Where a test names a host that is not on loopback, its own proxy stands in for that host.

use turnstile_image::testing::{Certificates, Response, Server};

use crate::mock::{Mock, demand_login, log_in, reference};
use crate::workspace::{Workspace, assert_fails, assert_gives};

fn proxy_to(server: Server) -> Server {
    Server::start(None, move |_| Response::tunnel(&server))
}

#[test]
fn a_proxy_carries_tls_but_not_loopback() {
    let workspace = Workspace::new();
    let mock = Mock::new(&workspace);
    let certificates = Certificates::generate();
    let proxy = proxy_to(mock.serve_faultless(Some(&certificates)));
    let pull = |source: &str| {
        let mut pull = workspace.pull(source);
        pull.env("SSL_CERT_FILE", certificates.ca_file()).env_remove("HTTPS_PROXY");
        pull.env("https_proxy", format!("http://u:p@{}", proxy.host()));
        pull
    };
    let direct = mock.serve_faultless(Some(&certificates));
    assert_gives(&mut pull(&reference(&direct)), &mock.id);
    assert!(proxy.requests().is_empty());

    workspace.store.remove(&mock.id).unwrap();
    assert_gives(&mut pull("registry.test/app"), &mock.id);
    let request = &proxy.requests()[0];
    assert_eq!((&*request.method, &*request.target), ("CONNECT", "registry.test:443"));
    assert_eq!(request.header("proxy-authorization"), Some("Basic dTpw"));

    assert_fails(&mut pull("other.test/app"), "certificate not valid for name");
    assert_fails(
        pull("registry.test/app").env("https_proxy", "socks5://127.0.0.1:1"),
        "HTTPS_PROXY is not",
    );
    let plain = proxy_to(mock.serve_faultless(None));
    assert_fails(
        pull("registry.test/app").env("https_proxy", plain.host()),
        "cannot reach registry.test",
    );
}

#[test]
fn mirrors_are_tried_in_turn_before_docker_hub() {
    let workspace = Workspace::new();
    let mock = Mock::new(&workspace);
    let certificates = Certificates::generate();
    let hub = proxy_to(mock.serve(Some(&certificates), demand_login));
    let empty = Server::start(None, |_| Response::new(401, "").header("www-authenticate", "Basic"));
    let partial = mock.serve(None, |mock, request, _| match mock.is_large_layer(request) {
        true => Response::new(404, ""),
        false => mock.answer(request),
    });
    let whole = mock.serve_faultless(None);
    log_in(&workspace, "https://index.docker.io/v1/");
    let mut pull = workspace.pull("alpine:3");
    pull.env("SSL_CERT_FILE", certificates.ca_file()).env("HTTPS_PROXY", hub.host());

    let mirrors = [
        empty.host(),
        format!("http://{}", partial.host()),
        format!("http://{}/hub/", whole.host()),
    ];
    let daemon = serde_json::json!({"debug": true, "registry-mirrors": mirrors});
    workspace
        .write(".config/docker/daemon.json", format!("\u{feff}{daemon:#}\n").replace('\n', "\r\n"));
    assert_gives(&mut pull, &mock.id);
    assert_eq!(whole.requests()[0].target, "/hub/v2/library/alpine/manifests/3");
    assert!(hub.requests().is_empty());

    workspace.store.remove("docker.io/library/alpine:3").unwrap();
    assert_gives(pull.env("TURNSTILE_REGISTRY_MIRRORS", mirrors[..2].join(",")), &mock.id);
    assert_eq!(hub.requests()[0].target, "registry-1.docker.io:443");
    assert!(empty.requests().iter().all(|request| request.header("authorization").is_none()));

    assert_fails(
        pull.env("TURNSTILE_REGISTRY_MIRRORS", "ftp://a"),
        "\"ftp://a\" in TURNSTILE_REGISTRY_MIRRORS",
    );
}

#[test]
fn config_json_may_come_from_windows_and_a_bad_one_is_named() {
    let workspace = Workspace::new();
    let mock = Mock::new(&workspace);
    let server = mock.serve(None, demand_login);
    let mut pull = workspace.pull(&reference(&server));
    let config = |auth: &str| {
        let auths = format!(r#""auths": {{"{}": {{"auth": "{auth}"}}}}"#, server.host());
        format!("\u{feff}{{\r\n{auths},\r\n\"credsStore\": \"\", \"credHelpers\": null}}\r\n")
    };
    workspace.write(".docker/config.json", config("dTpw"));
    assert_gives(&mut pull, &mock.id);
    for (content, reason) in [
        (config("dQ=="), "is not USER:PASSWORD in base64"),
        ("{\n\"auths\": ".into(), "config.json: EOF while parsing a value at line 2"),
        (String::new(), "needs `docker login"),
    ] {
        workspace.write(".docker/config.json", content);
        assert_fails(&mut pull, reason);
    }
}
