//! The targets on seeded inputs. The devices' own property tests cover the network, which takes root.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const FLAG: &str = "[a=,]{0,4}(,(ro|queues|iops|bandwidth|tap|ip|mac|window|dax|cid)(=[0-9a-f.:/KMG]{0,24})?){0,4}";
const REQUEST: &str = "((GET|PUT) /(vm|drives/a)? HTTP/1.1\r\n(Content-Length: [0-9]{1,2}\r\n)?\r\n[{}\":a]{0,20}){1,3}";

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn devices_stand_any_input(input in vec(any::<u8>(), 0..2000)) {
        turnstile_fuzz::devices(&input);
    }

    #[test]
    fn the_file_server_stands_any_input(input in vec(any::<u8>(), 0..2000)) {
        turnstile_fuzz::fuse(&input);
    }

    #[test]
    fn the_file_server_stands_any_saved_session(input in vec(any::<u8>(), 0..500)) {
        turnstile_fuzz::session(&input);
    }

    #[test]
    fn the_parser_of_snapshots_stands_any_state(input in vec(any::<u8>(), 0..60)) {
        turnstile_fuzz::snapshot(&input);
    }

    #[test]
    fn the_metadata_service_stands_any_guest(input in vec(any::<u8>(), 0..2000)) {
        turnstile_fuzz::metadata(&input);
    }

    #[test]
    fn the_vmm_stands_any_replies(input in vec(any::<u8>(), 0..200)) {
        turnstile_fuzz::replies(&input);
    }

    #[test]
    fn the_parsers_stand_any_text(input in prop_oneof![FLAG, REQUEST, ".*"]) {
        turnstile_fuzz::text(input.as_bytes());
    }
}
