//! Carries a guest's queries for 127.0.0.11 to Docker's embedded DNS server, and the answers back.

mod frame;
mod guest;
mod host;

pub use guest::relay_dns_in_guest;
pub use host::DnsRelay;
