//! Reads enough of an nftables rule's expressions to know Docker's rules from others.

use netlink_packet_core::{NLA_HEADER_SIZE, NlasIterator};
use turnstile_netlink::attribute;

use super::docker::{Rule, Target, c_string};

// From linux/netfilter/nf_tables.h and nf_tables_compat.h.
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CHAIN: u16 = 2;
const NFTA_NAT_TYPE: u16 = 1;
const NFTA_TARGET_NAME: u16 = 1;
const NFTA_TARGET_REV: u16 = 2;
const NFTA_TARGET_INFO: u16 = 3;
const NFT_PAYLOAD_NETWORK_HEADER: u32 = 1;
const NFT_CMP_EQ: u32 = 0;
const NFT_NAT_SNAT: u32 = 0;

// Offsets in an IPv4 header.
const SOURCE_OFFSET: u32 = 12;
const DESTINATION_OFFSET: u32 = 16;

/// Reads an `NFTA_RULE_EXPRESSIONS`. `None` is a rule unlike any of Docker's.
pub(super) fn parse(expressions: &[u8]) -> Option<Rule> {
    let mut rule = Rule { source: None, destination: None, target: Target::Other };
    // The offset in the IPv4 header from which the previous expression loaded.
    let mut loaded = None;
    // The address that the rule has put in a register, for `nat`.
    let mut address = None;
    for element in NlasIterator::new(expressions) {
        let element = element.ok()?;
        let len = element.length().into();
        let element = element.into_inner().get(NLA_HEADER_SIZE..len)?;
        let data = attribute(element, NFTA_EXPR_DATA).unwrap_or_default();
        let compared = loaded.take();
        match c_string(attribute(element, NFTA_EXPR_NAME)?).as_str() {
            "payload" if number(data, NFTA_PAYLOAD_BASE)? == NFT_PAYLOAD_NETWORK_HEADER => {
                loaded = number(data, NFTA_PAYLOAD_OFFSET);
            }
            "cmp" if number(data, NFTA_CMP_OP)? == NFT_CMP_EQ => match compared {
                Some(SOURCE_OFFSET) => rule.source = ipv4(data, NFTA_CMP_DATA),
                Some(DESTINATION_OFFSET) => rule.destination = ipv4(data, NFTA_CMP_DATA),
                _ => {}
            },
            "immediate" => {
                match attribute(attribute(data, NFTA_IMMEDIATE_DATA)?, NFTA_DATA_VERDICT) {
                    Some(verdict) => {
                        let chain = attribute(verdict, NFTA_VERDICT_CHAIN)?;
                        rule.target = Target::Jump(c_string(chain));
                    }
                    None => address = address.or(ipv4(data, NFTA_IMMEDIATE_DATA)),
                }
            }
            "nat" if number(data, NFTA_NAT_TYPE)? == NFT_NAT_SNAT => rule.target = Target::Snat,
            "nat" => rule.target = Target::Dnat(address?),
            "target" => {
                rule.target = Target::of_xtables(
                    &c_string(attribute(data, NFTA_TARGET_NAME)?),
                    number(data, NFTA_TARGET_REV)?,
                    attribute(data, NFTA_TARGET_INFO)?,
                );
            }
            "payload" | "meta" | "match" | "counter" => {}
            _ => return None,
        }
    }
    Some(rule)
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(attribute(attributes, kind)?.try_into().ok()?))
}

fn ipv4(attributes: &[u8], kind: u16) -> Option<[u8; 4]> {
    attribute(attribute(attributes, kind)?, NFTA_DATA_VALUE)?.try_into().ok()
}
