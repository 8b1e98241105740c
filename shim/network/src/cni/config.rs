//! The configuration (section 1). Its keys are sriov-cni's, so that a network can move between them.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{Code, Error};
use super::mac::Mac;
use super::nic::{LinkState, Setting};
use super::result::CniResult;

pub(super) const VERSIONS: [&str; 4] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0"];

const KEYS: &str = "deviceID runtimeConfig ipam dns mac mtu vlan vlanQoS vlanProto spoofchk trust \
                    link_state min_tx_rate max_tx_rate";

/// All that DEL needs, so that it still works after an ADD that refused the rest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    pub(super) cni_version: String,
    pub(super) name: String,
    #[serde(default)]
    pub(super) ipam: Ipam,
    pub(super) prev_result: Option<CniResult>,
    /// The whole configuration, which the IPAM plug-in is given too.
    #[serde(skip)]
    pub(super) text: String,
}

#[derive(Default, Deserialize)]
pub(super) struct Ipam {
    #[serde(rename = "type")]
    pub(super) plugin: Option<String>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

/// Which function the pod gets, and how it is to be set.
#[derive(Deserialize)]
pub(super) struct Options {
    #[serde(rename = "deviceID")]
    device_id: Option<String>,
    mac: Option<Mac>,
    #[serde(default, rename = "runtimeConfig")]
    runtime: RuntimeOptions,
    pub(super) mtu: Option<u16>,
    #[serde(default)]
    pub(super) dns: Map<String, Value>,
    vlan: Option<u32>,
    #[serde(rename = "vlanQoS")]
    vlan_qos: Option<u32>,
    #[serde(rename = "vlanProto")]
    vlan_protocol: Option<String>,
    spoofchk: Option<Switch>,
    trust: Option<Switch>,
    link_state: Option<LinkState>,
    min_tx_rate: Option<u32>,
    max_tx_rate: Option<u32>,
}

#[derive(Default, Deserialize)]
struct RuntimeOptions {
    #[serde(rename = "deviceID")]
    device_id: Option<String>,
    mac: Option<Mac>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Switch {
    On,
    Off,
}

impl Network {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let network = Self { text: text.to_owned(), ..decode(text)? };
        if !VERSIONS.contains(&network.cni_version.as_str()) {
            let given = network.cni_version;
            let known = VERSIONS.join(", ");
            let message = format!("cniVersion is {given:?}, and must be one of {known}");
            return Err(Code::IncompatibleVersion.because(message));
        }
        Ok(network)
    }

    pub(super) fn options(&self) -> Result<Options, Error> {
        // Runtimes add keys of their own, so unknown ones must pass. But plug-ins in Go take "VLAN"
        // for "vlan", and ignoring it would put the pod on the wrong network.
        let plain = |key: &str| key.replace(['_', '-', ' '], "").to_lowercase();
        for key in decode::<Map<String, Value>>(&self.text)?.keys() {
            if let Some(meant) = KEYS.split(' ').find(|k| k != key && plain(k) == plain(key)) {
                return Err(Code::InvalidConfig.because(format!("write {key:?} as {meant:?}")));
            }
        }
        if self.ipam.plugin.is_none() && !self.ipam.options.is_empty() {
            return Err(Code::InvalidConfig.because("ipam has no type"));
        }
        let options: Options = decode(&self.text)?;
        options.validate()?;
        Ok(options)
    }
}

impl Options {
    pub(super) fn device_id(&self) -> Result<&str, Error> {
        let mut given = self.runtime.device_id.iter().chain(&self.device_id);
        let id = given.find(|id| !id.is_empty()).map(String::as_str);
        id.ok_or_else(|| {
            Code::InvalidConfig.because("deviceID or runtimeConfig.deviceID is needed")
        })
    }

    pub(super) fn mac(&self) -> Option<Mac> {
        self.runtime.mac.or(self.mac)
    }

    /// What the physical function is to enforce, besides the MAC.
    pub(super) fn settings(&self) -> Vec<Setting> {
        let mut settings = Vec::new();
        if let Some(id) = self.vlan {
            settings.push(Setting::Vlan { id, qos: self.vlan_qos.unwrap_or(0) });
        }
        if self.min_tx_rate.is_some() || self.max_tx_rate.is_some() {
            let min = self.min_tx_rate.unwrap_or(0);
            settings.push(Setting::Rate { min, max: self.max_tx_rate.unwrap_or(0) });
        }
        settings.extend(self.spoofchk.map(|switch| Setting::SpoofCheck(switch == Switch::On)));
        settings.extend(self.trust.map(|switch| Setting::Trust(switch == Switch::On)));
        settings.extend(self.link_state.map(Setting::LinkState));
        settings
    }

    fn validate(&self) -> Result<(), Error> {
        if let Some(protocol) = &self.vlan_protocol
            && !protocol.eq_ignore_ascii_case("802.1q")
        {
            let message = format!("vlanProto is {protocol:?}, and only 802.1q is supported");
            return Err(Code::UnsupportedField.because(message));
        }
        let vlan = self.vlan.unwrap_or(0);
        let qos = self.vlan_qos.unwrap_or(0);
        let problem = match (self.mtu, self.min_tx_rate, self.max_tx_rate) {
            _ if vlan > 4094 => format!("vlan is {vlan}, and must be 0 to 4094"),
            _ if qos > 7 => format!("vlanQoS is {qos}, and must be 0 to 7"),
            _ if qos > 0 && vlan == 0 => "vlanQoS needs a vlan".to_owned(),
            (Some(mtu @ ..68), ..) => format!("mtu is {mtu}, and must be at least 68"),
            (_, Some(min), Some(max @ 1..)) if min > max => {
                format!("min_tx_rate, {min}, is more than max_tx_rate, {max}")
            }
            _ => return Ok(()),
        };
        Err(Code::InvalidConfig.because(problem))
    }
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| {
        let code = if error.is_data() { Code::InvalidConfig } else { Code::Decoding };
        code.because(format!("in the configuration: {error}"))
    })
}
