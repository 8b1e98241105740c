//! Formats, tokens and refusals.

use std::time::Duration;

use turnstile_mmds::testing::SETTINGS;
use turnstile_mmds::{Settings, Store, Version};

use crate::rig::Rig;

const JSON: &str = "accept: application/json";
const V2: Settings = Settings { version: Version::V2, ..SETTINGS };
const PUT_TOKEN: &str = "PUT /latest/api/token";

fn token_header(rig: &mut Rig) -> String {
    let (status, token) = rig.ask(PUT_TOKEN, &["X-metadata-token-ttl-seconds: 60"]);
    assert_eq!(status, 200);
    format!("X-metadata-token: {token}")
}

#[test]
fn a_path_is_a_json_pointer_and_the_accept_header_chooses_the_format() {
    let unsupported = "Cannot retrieve value. The value has an unsupported type.";
    let cases = [
        ("/id", (200, "seven"), (200, r#""seven""#)),
        ("http://host//disk///tags/0/", (200, "a"), (200, r#""a""#)),
        ("/disk/", (200, "root/\nsize\ntags"), (200, r#"{"root":{},"size":9,"tags":["a"]}"#)),
        ("/disk/size", (501, unsupported), (200, "9")),
        ("/no//", (404, "Resource not found: /no//."), (404, "Resource not found: /no//.")),
        ("id", (400, "Invalid URI."), (400, "Invalid URI.")),
    ];
    let mut rig = Rig::new(SETTINGS);
    let mut compatible = Rig::new(Settings { imds_compat: true, ..SETTINGS });
    for (path, text, json) in cases {
        let line = format!("GET {path}");
        assert_eq!(rig.ask(&line, &[]), (text.0, text.1.into()));
        assert_eq!(rig.ask(&line, &[JSON]), (json.0, json.1.into()));
        assert_eq!(compatible.ask(&line, &[JSON]), (text.0, text.1.into()));
    }
}

#[test]
fn a_store_without_a_document_is_null_to_the_guest() {
    let mut rig = Rig::on(Store::new(10), SETTINGS);
    assert_eq!(rig.ask("GET /", &[JSON]), (200, "null".into()));
    assert_eq!(rig.ask("GET /id", &[]).0, 404);
}

#[test]
fn both_versions_count_bad_tokens_and_only_the_second_refuses_them() {
    for (settings, status) in [(SETTINGS, 200), (V2, 401)] {
        let mut rig = Rig::new(settings);
        assert_eq!(rig.ask("GET /id", &[]).0, status);
        for token in ["", "forged", "ééééééééé", "xéééééééé"] {
            assert_eq!(rig.ask("GET /id", &[&format!("X-metadata-token: {token}")]).0, status);
        }
        for family in ["x-METADATA", "X-aws-ec2-metadata"] {
            let ttl = format!("{family}-token-ttl-seconds: 21600\r\n");
            let response = rig.raw(&format!("{PUT_TOKEN} HTTP/1.1\r\n{ttl}\r\n"));
            let (_, token) = response.split_once(&format!("{ttl}\r\n")).unwrap();
            assert_eq!(rig.ask("GET /id", &[&format!("{family}-token: {token}")]).1, "seven");
        }
        let counters = rig.store.counters();
        assert_eq!((counters.rx_no_token, counters.rx_invalid_token), (1, 4));
    }
}

#[test]
fn a_token_holds_unchanged_for_its_own_store_until_it_expires() {
    let mut rig = Rig::new(V2);
    let header = token_header(&mut rig);
    assert_eq!(Rig::on(rig.store.clone(), V2).ask("GET /id", &[&header]).0, 200);
    assert_eq!(Rig::new(V2).ask("GET /id", &[&header]), (401, "MMDS token not valid.".into()));
    for index in "X-metadata-token: ".len()..header.len() {
        let mut changed = header.clone();
        changed.replace_range(index..=index, if &header[index..=index] == "f" { "e" } else { "f" });
        assert_eq!(rig.ask("GET /id", &[&changed]).0, 401);
        assert_eq!(rig.ask("GET /id", &[&header[..index]]).0, 401);
    }
    rig.advance(Duration::from_secs(59));
    assert_eq!(rig.ask("GET /id", &[&header]).0, 200);
    rig.advance(Duration::from_secs(1));
    assert_eq!(rig.ask("GET /id", &[&header]).0, 401);
}

#[test]
fn each_refusal_has_its_status_and_says_why() {
    let long = format!("Cookie: {}", "a".repeat(9000));
    let cases = [
        (PUT_TOKEN, "Content-Length: 0", 400, "time to live value not found"),
        (PUT_TOKEN, "X-metadata-token-ttl-seconds: 0", 400, "token: 0. Please"),
        (PUT_TOKEN, "X-metadata-token-ttl-seconds: 21601", 400, "between 1 and 21600."),
        (PUT_TOKEN, "X-metadata-token-ttl-seconds: -1", 400, "Invalid value"),
        ("PUT /", "X-Forwarded-For: a", 400, "Unsupported header name. Key: X-Forwarded-For"),
        ("PUT /id", "X-metadata-token-ttl-seconds: 1", 404, "Resource not found: /id."),
        ("POST /id", "Host: a", 405, "method"),
        ("GET /id", "Content-Length: 100", 400, "Invalid request"),
        ("GET /id", "no colon", 400, "Invalid request"),
        ("GET /id", &long, 431, "too large"),
    ];
    let mut rig = Rig::new(SETTINGS);
    for (line, header, status, reason) in cases {
        let answer = rig.ask(line, &[header]);
        assert!(answer.0 == status && answer.1.contains(reason), "{header}: {answer:?}");
    }
    assert!(rig.raw("PATCH / HTTP/1.1\r\n\r\n").contains("\r\nAllow: GET, PUT\r\n"));
    assert!(rig.raw("GET / HTTP/2.0\r\n\r\n").starts_with("HTTP/1.1 501"));
}
