//! The rules of iptables-legacy and its kin, by the socket options of
//! `linux/netfilter_ipv4/ip_tables.h`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use turnstile_netlink::field;
use turnstile_sys::Context;

use super::entries;
use crate::error::bypassed;

/// `XT_TABLE_MAXNAMELEN`. Each request starts with the table's name.
const NAME_LEN: usize = 32;
/// The offset of `entrytable` in `ipt_get_entries`.
const ENTRIES_OFFSET: usize = 40;
/// The offset of `verdict` in `xt_standard_target`.
const VERDICT_OFFSET: usize = 32;
/// A standard target holds a verdict as its negation, less one.
const ACCEPT: i32 = -libc::NF_ACCEPT - 1;

const IP_CHAINS: &[&str] = &["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// What differs between the tables of IPv4, IPv6 and ARP.
struct Family {
    /// The start of the names of the program and of the list of tables in /proc.
    name: &'static str,
    domain: AddressFamily,
    level: i32,
    /// `IPT_SO_GET_INFO`, which `IPT_SO_GET_ENTRIES` follows.
    get_info: i32,
    /// The built-in chains, by the number of their hook.
    chains: &'static [&'static str],
    /// The size of `ipt_entry`.
    entry_len: usize,
}

const FAMILIES: [Family; 3] = [
    Family {
        name: "ip",
        domain: AddressFamily::INET,
        level: libc::SOL_IP,
        get_info: 64,
        chains: IP_CHAINS,
        entry_len: 112,
    },
    Family {
        name: "ip6",
        domain: AddressFamily::INET6,
        level: libc::SOL_IPV6,
        get_info: 64,
        chains: IP_CHAINS,
        entry_len: 168,
    },
    Family {
        name: "arp",
        domain: AddressFamily::INET,
        level: libc::SOL_IP,
        get_info: 96,
        chains: &["INPUT", "OUTPUT", "FORWARD"],
        entry_len: 192,
    },
];

/// A table exists as soon as anybody lists it, so one that only accepts must pass.
pub(super) fn check() -> io::Result<()> {
    for family in FAMILIES {
        let name = family.name;
        let tables = match fs::read_to_string(format!("/proc/thread-self/net/{name}_tables_names"))
        {
            // The module is not loaded, so no namespace has such a table.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            tables => tables.context(format_args!("list the tables of {name}tables-legacy"))?,
        };
        for table in tables.lines() {
            let chain = loop {
                match family.chain_in_use(table) {
                    // The table was replaced between the two requests for it.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    result => break result,
                }
            };
            let chain =
                chain.context(format_args!("read the table {table} of {name}tables-legacy"))?;
            if let Some(chain) = chain {
                return Err(bypassed(format_args!(
                    "{name}tables-legacy rules in chain {chain} of table {table}"
                )));
            }
        }
    }
    Ok(())
}

impl Family {
    /// The first built-in chain that has a policy other than ACCEPT, or a rule that is not for
    /// Docker's DNS server.
    fn chain_in_use(&self, table: &str) -> io::Result<Option<&'static str>> {
        let socket = socket_with(self.domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        // After the name, `ipt_getinfo` has these words: valid_hooks, hook_entry[hooks],
        // underflow[hooks], num_entries and size.
        let hooks = self.chains.len();
        let mut info = request(table, NAME_LEN + 4 * (2 * hooks + 3));
        self.get(&socket, self.get_info, &mut info)?;
        let word = |index: usize| field(&info, NAME_LEN + 4 * index).map(u32::from_ne_bytes);
        let valid_hooks = word(0)?;
        let size = word(2 * hooks + 2)?;

        let mut entries = request(table, ENTRIES_OFFSET + size as usize);
        entries[NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
        self.get(&socket, self.get_info + 1, &mut entries)?;

        for (hook, chain) in self.chains.iter().enumerate() {
            if valid_hooks & (1 << hook) == 0 {
                continue;
            }
            // A chain's last entry is its policy, which has a target and no match.
            let first_entry = word(1 + hook)? as usize;
            let last_entry = word(1 + hooks + hook)? as usize;
            let policy =
                field(&entries, ENTRIES_OFFSET + last_entry + self.entry_len + VERDICT_OFFSET)?;
            let rules = first_entry..last_entry;
            let are_harmless = rules.is_empty()
                || (self.name == "ip"
                    && table == "nat"
                    && entries::are_for_resolver(&entries[ENTRIES_OFFSET..], chain, rules)?);
            if !are_harmless || i32::from_ne_bytes(policy) != ACCEPT {
                return Ok(Some(chain));
            }
        }
        Ok(None)
    }

    fn get(&self, socket: &OwnedFd, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let mut len = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let value = buffer.as_mut_ptr().cast();
        // SAFETY: the kernel reads and writes at most `len` bytes of `buffer`.
        match unsafe {
            libc::getsockopt(socket.as_raw_fd(), self.level, option, value, &raw mut len)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn request(table: &str, len: usize) -> Vec<u8> {
    let mut bytes = table.as_bytes().to_vec();
    bytes.resize(len, 0);
    bytes
}
