//! The helper as a real, confined process, with Linux's own stack as its guest. All but `frames`
//! take root, for the namespaces and the tap.
#![allow(clippy::unwrap_used)]

mod datagrams;
mod dns;
mod firewall;
mod frames;
mod life;
mod namespace;
mod publish;
mod site;
mod tap;
mod tcp;

/// The test harness owns `main`, so the helper starts from a constructor.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY_POINT: extern "C" fn() = serve_if_child;

extern "C" fn serve_if_child() {
    turnstile_usernet::serve_if_child();
}
