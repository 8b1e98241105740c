//! The rules of nft(8) and of iptables-nft, by the messages of `linux/netfilter/nf_tables.h`.

use std::io;

use rustix::net::netlink::NETFILTER;
use turnstile_sys::Context;

use super::docker::c_string;
use super::expressions;
use crate::error::bypassed;
use crate::netlink::{self, RawMessage};

const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFT_MSG_GETCHAIN: u16 = 4;
const NFT_MSG_GETRULE: u16 = 7;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFPROTO_IPV4: u8 = 2;
const NF_DROP: u32 = 0;

/// The `nfgenmsg` that starts a request for all address families.
const ALL_FAMILIES: [u8; 4] = [0; 4];

/// Tables and chains that are empty, and accept everything, are what a flush leaves. They pass.
pub(super) fn check() -> io::Result<()> {
    for rule in dump(NFT_MSG_GETRULE)? {
        let table = text(&rule, NFTA_RULE_TABLE);
        let chain = text(&rule, NFTA_RULE_CHAIN);
        if rule.payload.first() == Some(&NFPROTO_IPV4)
            && let Some(rule) = attribute(&rule, NFTA_RULE_EXPRESSIONS).and_then(expressions::parse)
            && rule.is_for_resolver(&table, &chain)
        {
            continue;
        }
        return Err(bypassed(format_args!(
            "nftables or iptables-nft rules in chain {chain} of table {table}"
        )));
    }
    for chain in dump(NFT_MSG_GETCHAIN)? {
        if attribute(&chain, NFTA_CHAIN_POLICY) == Some(&NF_DROP.to_be_bytes()) {
            let table = text(&chain, NFTA_CHAIN_TABLE);
            let chain = text(&chain, NFTA_CHAIN_NAME);
            return Err(bypassed(format_args!(
                "an nftables or iptables-nft drop policy on chain {chain} of table {table}"
            )));
        }
    }
    Ok(())
}

fn dump(command: u16) -> io::Result<Vec<RawMessage>> {
    let request =
        RawMessage { kind: NFNL_SUBSYS_NFTABLES << 8 | command, payload: ALL_FAMILIES.into() };
    Ok(netlink::dump_if_supported(NETFILTER, &request).context("list nftables rules")?)
}

fn attribute(message: &RawMessage, kind: u16) -> Option<&[u8]> {
    turnstile_netlink::attribute(message.payload.get(ALL_FAMILIES.len()..)?, kind)
}

fn text(message: &RawMessage, kind: u16) -> String {
    c_string(attribute(message, kind).unwrap_or_default())
}
