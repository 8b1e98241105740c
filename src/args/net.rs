//! The values of `--net` and `--vsock`.

use std::ffi::OsString;
use std::net::IpAddr;

use turnstile::{Net, Vsock, parse_mac};

use super::fields::{self, key_and_value};
use super::size::{parse_bandwidth, parse_frequency};

const TAP_FORMS: &[&str] =
    &["tap=NAME", "mac=XX:XX:XX:XX:XX:XX", "ip=ADDRESS/PREFIX", "gateway=ADDRESS", "queues=N"];

const USER_FORMS: &[&str] = &["allow=CIDR[:PORT]"];

const LIMIT_FORMS: &[&str] =
    &["rx-bandwidth=N(B|K|M|G)", "tx-bandwidth=N(B|K|M|G)", "rx-pps=N", "tx-pps=N"];

pub fn parse(text: &str) -> Result<Net, String> {
    let mut options: Vec<_> = text.split(',').collect();
    if options.extract_if(.., |option| *option == "user").count() > 0 {
        return parse_user(options);
    }
    let taps = options.extract_if(.., |option| key_and_value(option).0 == "tap");
    let [(_, Some(tap))] = taps.map(key_and_value).collect::<Vec<_>>()[..] else {
        return Err("expected `user` or one tap=NAME".into());
    };
    fields::apply_all(Net::tap(tap), options, &[TAP_FORMS, LIMIT_FORMS].concat(), apply)
}

fn parse_user(mut options: Vec<&str>) -> Result<Net, String> {
    let mut net = Net::user();
    for option in options.extract_if(.., |option| option.starts_with("allow=")) {
        let rule = key_and_value(option).1.unwrap_or_default().parse();
        net = net.allow(rule.map_err(|error| format!("`{option}`: {error}"))?);
    }
    fields::apply_all(net, options, &[USER_FORMS, LIMIT_FORMS].concat(), apply)
}

pub fn parse_vsock(text: OsString) -> Result<Vsock, String> {
    let (path, options) = fields::split(&text)?;
    let apply = |vsock: Vsock, _: &str, cid: Option<&str>| Some(vsock.cid(cid?.parse().ok()?));
    fields::apply_all(Vsock::new(path), options, &["cid=N"], apply)
}

fn apply(net: Net, key: &str, value: Option<&str>) -> Option<Net> {
    let value = value?;
    Some(match key {
        "mac" => net.mac(parse_mac(value)?),
        "ip" => parse_address(value).map(|(address, prefix)| net.address(address, prefix))?,
        "gateway" => net.gateway(value.parse::<IpAddr>().ok()?),
        "queues" => net.queues(value.parse().ok()?),
        "rx-bandwidth" => net.receive_bandwidth_limit(parse_bandwidth(value)?),
        "tx-bandwidth" => net.transmit_bandwidth_limit(parse_bandwidth(value)?),
        "rx-pps" => net.receive_packet_limit(parse_frequency(value)?),
        "tx-pps" => net.transmit_packet_limit(parse_frequency(value)?),
        _ => return None,
    })
}

pub(super) fn parse_address(text: &str) -> Option<(IpAddr, u8)> {
    let (address, prefix) = text.split_once('/')?;
    address.parse().ok().zip(prefix.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn options_come_in_any_order_and_addresses_repeat() {
        let expected = Net::tap("t").mac([2, 0, 0, 0, 0xab, 0xcd]).address([10, 0, 0, 2], 24);
        assert_eq!(
            parse("mac=02:00:00:00:AB:cd,ip=10.0.0.2/24,tap=t,ip=::1/128"),
            Ok(expected.address(Ipv6Addr::LOCALHOST, 128))
        );
    }

    #[test]
    fn a_wrong_option_is_shown_beside_the_right_form() {
        let error = |text| parse(text).unwrap_err();
        assert_eq!(["tap0", "tap=a,tap=b", ""].map(error), ["expected `user` or one tap=NAME"; 3]);
        assert_eq!(error("tap=t,ip=10.0.0.2"), "`ip=10.0.0.2` must be `ip=ADDRESS/PREFIX`");
        assert!(error("tap=t,mac=02:00:00:00:00").ends_with("`mac=XX:XX:XX:XX:XX:XX`"));
        assert!(error("user,allow=10.0.0.0/33").starts_with("`allow=10.0.0.0/33`: "));
        assert!(
            error("user,ip=10.0.0.2/24").contains("not one of the options allow=CIDR[:PORT], rx")
        );
        assert_eq!(parse_vsock("s,cid=x".into()).unwrap_err(), "`cid=x` must be `cid=N`");
    }
}
