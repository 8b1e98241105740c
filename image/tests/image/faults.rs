//! Registries that fail, pulls that are killed, and disks that fill.

use std::fs;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use turnstile_image::Store;
use turnstile_image::testing::{ImageBuilder, LayerBuilder, Response, Server, sha256};

use crate::mock::{Mock, demand_login, log_in, reference};
use crate::mount::Mount;
use crate::workspace::*;

fn setup() -> (Workspace, Mock) {
    let workspace = Workspace::new();
    let mock = Mock::new(&workspace);
    (workspace, mock)
}

#[test]
fn a_busy_registry_is_asked_again_when_it_says() {
    let (workspace, mock) = setup();
    let server = mock.serve(None, |mock, request, count| match count {
        0 if mock.is_large_layer(request) => Response::new(429, "").header("retry-after", "1"),
        0 => Response::new(503, "").header("retry-after", "Thu, 01 Jan 1970 00:00:00 GMT"),
        _ => mock.answer(request),
    });
    let start = Instant::now();
    let events = assert_gives(&mut workspace.pull(&reference(&server)), &mock.id);
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(events.matches("Retrying").count(), 4, "{events}");
}

#[test]
fn retries_are_bounded() {
    let workspace = Workspace::new();
    let down = Server::start(None, |_| Response::new(503, "").header("retry-after", "0"));
    assert_fails(&mut workspace.pull(&reference(&down)), "gave up after 5 attempts");
    assert_eq!(down.requests().len(), 5);

    let body = r#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "quota"}]}"#;
    let limited =
        Server::start(None, move |_| Response::new(429, body).header("retry-after", "3600"));
    assert_fails(&mut workspace.pull(&reference(&limited)), "quota; try again in 3600 s");

    let circle = Server::start(None, |_| Response::new(307, "").header("location", "again"));
    assert_fails(&mut workspace.pull(&reference(&circle)), "redirects more than 10 times");
    workspace.assert_holds_no_image();
}

#[test]
fn a_cut_download_goes_on_from_where_it_was() {
    let (workspace, mock) = setup();
    let server = mock.serve(None, |mock, request, count| match count {
        0 if request.target.contains("manifests") => mock.answer(request).cut_after(10),
        _ => mock.answer(request).cut_after(120_000),
    });
    let events = assert_gives(&mut workspace.pull(&reference(&server)), &mock.id);
    assert_eq!(mock.ranges(&server), ["", "bytes=120000-", "bytes=240000-"]);
    let layers = manifest(&workspace.path("served"))["layers"].clone();
    let total = layers[0]["size"].as_u64().unwrap() + layers[1]["size"].as_u64().unwrap();
    assert!(events.contains(&format!("done_bytes: {total}, total_bytes: {total} ")), "{events}");
}

#[test]
#[ignore = "long: waits for the timeout of a minute"]
fn a_download_that_falls_silent_is_taken_up_again() {
    let (workspace, mock) = setup();
    let server = mock.serve(None, |mock, request, count| match count {
        0 if mock.is_large_layer(request) => mock.answer(request).stall_after(100_000),
        _ => mock.answer(request),
    });
    assert!(assert_gives(&mut workspace.pull(&reference(&server)), &mock.id).contains("timeout"));
    assert_eq!(mock.ranges(&server), ["", "bytes=100000-"]);
}

#[test]
fn a_registry_may_ignore_or_refuse_a_range() {
    let (workspace, mock) = setup();
    let server = mock.serve(None, |mock, request, count| match count {
        0 => Response::new(200, mock.content(request)).cut_after(2000),
        1 => Response::new(200, mock.content(request)).cut_after(3000),
        2 => Response::new(416, ""),
        _ => mock.answer(request),
    });
    assert_gives(&mut workspace.pull(&reference(&server)), &mock.id);
    assert_eq!(mock.ranges(&server), ["", "bytes=2000-", "bytes=3000-", ""]);
}

#[test]
fn no_credentials_follow_a_redirect_to_another_host() {
    let (workspace, mock) = setup();
    let storage = mock.serve(None, |mock, request, count| match count {
        0 | 1 => mock.answer(request).cut_after(200_000),
        _ => demand_login(mock, request, count),
    });
    let location = format!("http://{}", storage.host());
    let server = mock.serve(None, move |mock, request, count| {
        if request.header("authorization").is_none() || request.target.starts_with("/moved") {
            return demand_login(mock, request, count);
        }
        let base = if mock.is_large_layer(request) { &location } else { "/moved" };
        Response::new(307, "")
            .header("location", &format!("{base}{}?signature=secret", request.target))
    });
    log_in(&workspace, &server.host());
    assert_gives(&mut workspace.pull(&reference(&server)), &mock.id);
    assert_eq!(mock.ranges(&storage), ["", "bytes=200000-"]);

    workspace.store.remove(&mock.id).unwrap();
    assert!(!assert_fails(&mut workspace.pull(&reference(&server)), "401").contains("secret"));
    assert!(storage.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn plain_http_never_leaves_loopback() {
    let workspace = Workspace::new();
    for (status, header, value) in [
        (307, "location", "http://registry.test/x"),
        (401, "www-authenticate", "Bearer realm=\"http://registry.test/token\""),
    ] {
        let server = Server::start(None, move |_| Response::new(status, "").header(header, value));
        assert_fails(&mut workspace.pull(&reference(&server)), "plain HTTP is only for loopback");
    }
}

#[test]
fn a_token_that_expires_is_replaced() {
    let (workspace, mock) = setup();
    let valid = Arc::new(AtomicUsize::new(0));
    let current = Arc::clone(&valid);
    let tokens = Server::start(None, move |request| {
        assert_eq!(request.fields("scope"), ["repository:app:pull"]);
        Response::new(200, format!(r#"{{"token": "{}"}}"#, current.load(Ordering::SeqCst)))
    });
    let challenge = format!("Bearer realm=\"http://{}/token\"", tokens.host());
    let server = mock.serve(None, move |mock, request, _| {
        let expected = format!("Bearer {}", valid.load(Ordering::SeqCst));
        if request.header("authorization") != Some(&expected) {
            return Response::new(401, "").header("www-authenticate", &challenge);
        }
        // One token ends before the downloads, and one in the middle of them.
        let starts_large_layer = mock.is_large_layer(request) && request.header("range").is_none();
        if request.target.contains(&mock.id) || starts_large_layer {
            valid.fetch_add(1, Ordering::SeqCst);
        }
        mock.answer(request).cut_after(200_000)
    });
    assert_gives(&mut workspace.pull(&reference(&server)), &mock.id);
    assert_eq!(tokens.requests().len(), 3);
}

#[test]
fn content_that_does_not_match_its_digest_is_refused() {
    let (workspace, mock) = setup();
    for digest in [mock.id.clone(), mock.large_layer.clone()] {
        let expected = format!("does not match its digest {digest}");
        let server = mock.serve(None, move |mock, request, _| {
            let mut content = mock.content(request);
            content[20] ^= u8::from(request.target.contains(&digest));
            Response::new(200, content)
        });
        assert_fails(&mut workspace.pull(&reference(&server)), &expected);
    }

    let other = sha256(b"other");
    let stated = other.clone();
    let manifest = manifest(&workspace.path("served")).to_string();
    let liar = Server::start(None, move |_| {
        Response::new(200, manifest.clone()).header("docker-content-digest", &stated)
    });
    for source in [reference(&liar), format!("{}@{other}", reference(&liar))] {
        assert_fails(&mut workspace.pull(&source), &format!("does not match its digest {other}"));
    }

    let long = mock.serve(None, |mock, request, _| match mock.is_large_layer(request) {
        true => Response::new(200, vec![0; 1 << 20]),
        false => mock.answer(request),
    });
    assert_fails(&mut workspace.pull(&reference(&long)), "sent more than the manifest's");
    let huge = Server::start(None, |_| Response::new(200, vec![b' '; 9 << 20]));
    assert_fails(&mut workspace.pull(&reference(&huge)), "sent more than 8388608 bytes");
    workspace.assert_holds_no_image();
}

/// A pull that has 100,000 bytes of the large layer on disk, and waits for more.
struct StalledPull {
    process: Child,
    blob: std::path::PathBuf,
    server: Server,
}

impl StalledPull {
    fn start(workspace: &Workspace, mock: &Mock) -> Self {
        let server = mock.serve(None, |mock, request, count| match count {
            0 if mock.is_large_layer(request) => mock.answer(request).stall_after(100_000),
            _ => mock.answer(request),
        });
        let mut process =
            workspace.pull(&reference(&server)).stderr(Stdio::null()).spawn().unwrap();
        let staging = workspace.path("store/staging").join(&mock.id["sha256:".len()..]);
        let blob = staging.join(mock.large_layer.replace(':', "-"));
        while !blob.metadata().is_ok_and(|metadata| metadata.len() == 100_000) {
            assert_eq!(process.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(5));
        }
        Self { process, blob, server }
    }

    fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for StalledPull {
    fn drop(&mut self) {
        self.kill();
    }
}

#[test]
fn a_killed_pull_is_resumed_even_from_a_damaged_part() {
    for is_damaged in [false, true] {
        let (workspace, mock) = setup();
        let mut pull = StalledPull::start(&workspace, &mock);
        pull.kill();
        assert_eq!(workspace.store.list().unwrap(), []);
        let mut expected = vec!["", "bytes=100000-"];
        if is_damaged {
            fs::write(&pull.blob, vec![0; 100_000]).unwrap();
            expected.push("");
        }
        // This is what a kill during the conversion leaves.
        fs::create_dir(pull.blob.with_file_name("image")).unwrap();
        fs::write(pull.blob.with_file_name("image/root.erofs"), "half").unwrap();

        assert_gives(&mut workspace.pull(&reference(&pull.server)), &mock.id);
        assert_eq!(mock.ranges(&pull.server), expected);
        assert!(files_below(&workspace.path("store/staging")).is_empty());
    }
}

#[test]
fn another_pull_spares_a_running_one_and_clears_up_a_killed_one() {
    let (workspace, mock) = setup();
    let mut pull = StalledPull::start(&workspace, &mock);
    workspace.import(&sample(2)).unwrap();
    assert!(pull.blob.exists());
    pull.kill();
    workspace.import(&sample(3)).unwrap();
    assert!(files_below(&workspace.path("store/staging")).is_empty());
}

#[test]
fn pulls_at_once_download_once_and_keep_every_name() {
    let (workspace, mock) = setup();
    fs::remove_dir_all(workspace.path("store")).unwrap();
    let server = mock.serve(None, |mock, request, _| mock.answer(request).cut_after(200_000));
    std::thread::scope(|scope| {
        for tag in [1, 1, 2, 3, 4] {
            let mut pull = workspace.pull(&format!("{}:{tag}", reference(&server)));
            let id = &mock.id;
            scope.spawn(move || assert_gives(&mut pull, id));
        }
    });
    assert_eq!(mock.ranges(&server), ["", "bytes=200000-"]);
    assert_eq!(workspace.store.list().unwrap().len(), 4);
    assert_eq!(Mount::image(&get(&workspace.store, &mock.id).unwrap()).files().len(), 2);
}

#[test]
fn a_full_disk_is_named_and_leaves_nothing() {
    let (workspace, mock) = setup();
    let server = mock.serve_faultless(None);
    workspace.shell("tar -czf served.tgz -C served .", "tar");
    let disk = Mount::new("tmpfs", "size=200k", "none".as_ref());
    let store = Store::open(disk.path("store")).unwrap();
    for source in
        [reference(&server).into(), workspace.path("served"), workspace.path("served.tgz")]
    {
        let error = assert_error(get(&store, source), "No space left on device");
        assert!(error.to_string().contains(disk.root.to_str().unwrap()), "{error}");
        assert_eq!(disk.files(), ["store/version"]);
    }

    ImageBuilder::new()
        .layer(LayerBuilder::new().file("a", "1"))
        .write_layout(workspace.path("small"));
    let small = get(&store, workspace.path("small")).unwrap();
    fs::write(disk.path("filler"), vec![1; 1 << 20]).unwrap_err();
    assert_eq!(store.remove(&small.id).unwrap().deleted, Some(small.id));
}
