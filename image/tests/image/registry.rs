//! Pulls from the real `docker-registry`, with TLS and tokens.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use turnstile_image::testing::Registry;

use crate::mount::Mount;
use crate::workspace::*;

#[test]
fn every_media_type_is_pulled_by_tag_and_by_digest() {
    let registry = Registry::start();
    let workspace = Workspace::new();
    let driver = |verb, source: &str| {
        let mut driver = workspace.driver(verb, source);
        driver.env("SSL_CERT_FILE", registry.ca_file());
        driver
    };
    let layout = workspace.path("layout");
    sample(2).architecture("arm64").name("arm").write_layout(&layout);
    sample(1).write_layout(&layout);
    merge_as_platforms(&layout, &["linux/arm64", "linux/amd64"]);

    for (name, flags) in [
        ("zstd", &["--dest-compress", "--dest-compress-format", "zstd"][..]),
        ("oci", &["--preserve-digests"]),
        ("docker", &["--format", "v2s2"]),
        ("index", &["--all", "--preserve-digests"]),
        ("list", &["--all", "--format", "v2s2"]),
    ] {
        let reference = registry.push_with(&layout, &format!("public/{name}:1"), flags);
        let output = driver("get", &reference).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let image = get(&workspace.store, &reference).unwrap();
        assert_eq!(fs::read(Mount::image(&image).path("etc/big")).unwrap(), noise(1, 300_000));
        let digest = workspace.store.list().unwrap().remove(0).digest.unwrap();
        workspace.store.remove(&reference).unwrap();

        let events = assert_gives(&mut driver("get", &format!("{reference}@{digest}")), &image.id);
        assert!(events.contains("Downloading") && events.ends_with("layer: 2, layers: 2 }\n"));
        workspace.store.remove(&image.id).unwrap();
    }
    let unknown = format!("{}/public/oci:2", registry.host());
    assert_fails(&mut driver("get", &unknown), "404 Not Found: manifest unknown");
}

#[test]
fn dockers_certificates_and_credentials_are_used() {
    let registry = Registry::start();
    let workspace = Workspace::new();
    let id = sample(1).write_layout(workspace.path("layout"));
    let reference = registry.push(&workspace.path("layout"), "private/app:1");
    let host = registry.host();
    let mut pull = workspace.pull(&reference);

    assert_fails(&mut pull, &format!("certs.d/{host}/ca.crt"));
    let authority = fs::read(registry.ca_file()).unwrap();
    workspace.write("trusted/any.pem", &authority);
    let mut by_directory = workspace.pull(&reference);
    assert_fails(by_directory.env("SSL_CERT_DIR", workspace.path("trusted")), "401");
    workspace.write(&format!(".config/docker/certs.d/{host}/ca.crt"), authority);
    assert_fails(&mut pull, &format!("needs `docker login {host}`"));
    assert_gives(
        workspace.pull(&reference).env("DOCKER_CONFIG", registry.docker_config_dir()),
        &id,
    );

    let configure =
        |config: serde_json::Value| workspace.write(".docker/config.json", config.to_string());
    let (user, password) = Registry::LOGIN.split_once(':').unwrap();
    configure(
        json!({"auths": {format!("https://{host}/v1/"): {"username": user, "password": password}}}),
    );
    assert_gives(&mut pull, &id);
    configure(
        json!({"auths": {host: {"auth": "dTo=", "identitytoken": Registry::IDENTITY_TOKEN}}}),
    );
    assert_gives(&mut pull, &id);
    configure(json!({"auths": {host: {"username": user, "password": "wrong"}}}));
    assert_fails(&mut pull, "are wrong");

    for (name, user, secret) in [("a", user, password), ("b", "<token>", Registry::IDENTITY_TOKEN)]
    {
        let answer = json!({"Username": user, "Secret": secret});
        let script = format!("#!/bin/sh\nread host; [ $1.$host = get.{host} ] && echo '{answer}'");
        let helper = workspace.write(&format!("bin/docker-credential-{name}"), script);
        fs::set_permissions(helper, fs::Permissions::from_mode(0o755)).unwrap();
    }
    pull.env("PATH", workspace.path("bin"));
    configure(json!({"auths": {host: {}}, "credsStore": "a"}));
    assert_gives(&mut pull, &id);
    configure(json!({"credsStore": "gone", "credHelpers": {host: "b"}}));
    assert_gives(&mut pull, &id);
    configure(json!({"credsStore": "gone"}));
    assert!(
        assert_fails(&mut pull, "needs `docker login").contains("docker-credential-gone, which")
    );
}
