//! Every relative link leads to a file of the checkout, and every anchor to a heading.

use pulldown_cmark::{Event, Tag, TagEnd};

use crate::assert_no_faults;
use crate::page::{Page, checkout};

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Page) -> Vec<String> {
    let mut anchors = Vec::new();
    let mut heading = String::new();
    for (event, _) in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                let mut anchor = heading.to_lowercase().replace(' ', "-");
                anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                anchors.push(anchor);
            }
            _ => {}
        }
    }
    anchors
}

fn resolves(page: &Page, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.name.clone() } else { page.name.with_file_name(file) };
    checkout().join(&target).exists()
        && (anchor.is_empty() || anchors(&Page::read(target)).iter().any(|other| other == anchor))
}

/// The page's relative links and images, each with its place.
fn links(page: &Page) -> Vec<(String, String)> {
    let mut links = Vec::new();
    for (event, place) in page.events() {
        if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            && !dest_url.contains("://")
        {
            links.push((dest_url.into_string(), place));
        }
    }
    links
}

#[test]
fn every_link_resolves() {
    let mut pages = Page::all();
    pages.push(Page::read("CHANGELOG.md".into()));
    let mut faults = Vec::new();
    for page in &pages {
        for (link, place) in links(page) {
            if !resolves(page, &link) {
                faults.push(format!("{place}: {link} leads nowhere"));
            }
        }
    }
    assert_no_faults(&faults);
}

#[test]
fn a_missing_file_or_heading_is_noticed() {
    let page = Page::read("docs/testing.md".into());
    assert!(resolves(&page, "#testing") && resolves(&page, "../README.md#turnstile"));
    for link in ["#no-such-heading", "README.md", "../README.md#testing-it-all"] {
        assert!(!resolves(&page, link), "{link} was accepted");
    }
}

#[test]
fn the_readme_links_every_page() {
    let links = links(&Page::read("README.md".into()));
    let mut faults = Vec::new();
    for page in Page::all() {
        let name = page.name.to_str().unwrap();
        if name != "README.md" && !links.iter().any(|(link, _)| link == name) {
            faults.push(format!("README.md does not link {name}"));
        }
    }
    assert_no_faults(&faults);
}
