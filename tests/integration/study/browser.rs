//! Loads a page in Chromium, and says what it shows.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use turnstile_lab::Process;

/// Chromium has a least width of its own, which a frame has not.
const FRAME: &str = "<iframe src='PAGE' width=WIDTH frameborder=0 onload='
    const page = this.contentDocument;
    page.querySelectorAll(`details`).forEach(it => it.open = true);
    const text = page.body.innerText;
    const charts = [...page.querySelectorAll(`svg`)].filter(it => it.clientWidth > 250).length;
    const isLight = colour => colour.match(/[0-9]+/)[0] > 128;
    const facts = {
        width: page.documentElement.scrollWidth,
        images: page.images.length,
        charts,
        has_light_text: isLight(getComputedStyle(page.body).color),
        has_light_labels: isLight(getComputedStyle(page.querySelector(`svg text`)).fill),
    };
    document.body.innerHTML = `<xmp></xmp>`;
    document.body.firstChild.textContent = JSON.stringify({ ...facts, text })'></iframe>";

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                     --disable-background-networking --disable-component-update \
                     --allow-file-access-from-files --dump-dom";

#[derive(Debug, Deserialize)]
pub struct Page {
    /// The width includes what overflows.
    pub width: u32,
    /// The charts that are large enough to read.
    pub charts: usize,
    pub images: usize,
    pub has_light_text: bool,
    /// The labels are those of the charts.
    pub has_light_labels: bool,
    pub text: String,
}

pub fn load(page: &Path, width: u32, is_dark: bool) -> Page {
    let dir = tempfile::tempdir().unwrap();
    let frame = FRAME.replace("WIDTH", &width.to_string()).replace("PAGE", page.to_str().unwrap());
    fs::write(dir.path().join("frame.html"), frame).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", dir.path().display()));
    chromium.arg(format!("--blink-settings=preferredColorScheme={}", u8::from(!is_dark)));
    if rustix::process::geteuid().is_root() {
        // Chromium does not start as root otherwise.
        chromium.arg("--no-sandbox");
    }
    let dom = Process::run(chromium.arg(dir.path().join("frame.html"))).assert_code(0).stdout;
    let facts = dom.split_once("<xmp>").and_then(|(_, rest)| rest.split_once("</xmp>"));
    serde_json::from_str(facts.expect(&dom).0).unwrap()
}
