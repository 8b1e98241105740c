//! The few requests that the pod makes of the API server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{Request, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

const SERVICE_ACCOUNT: &str = "var/run/secrets/kubernetes.io/serviceaccount";
const NAMESPACE: &str = "/api/v1/namespaces/turnstile";
const DAEMON_SET: &str = "/apis/apps/v1/namespaces/turnstile/daemonsets/turnstile-node";
const RBAC: &str = "rbac.authorization.k8s.io";
const REMOVAL_ROLE: &str = "turnstile-node-removal";

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ATTEMPTS: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Cluster {
    agent: Agent,
    server: String,
    token_path: PathBuf,
    node_name: String,
}

impl Cluster {
    /// Uses the service account among the pod's files, which are below `pod_files`.
    pub fn new(node_name: String, pod_files: &Path) -> Result<Self> {
        let variable = |name| env::var(name).context(name);
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let server = format!("https://{host}:{}", variable("KUBERNETES_SERVICE_PORT")?);

        let account = pod_files.join(SERVICE_ACCOUNT);
        let pem = fs::read(account.join("ca.crt")).context("the service account's ca.crt")?;
        let mut roots = Vec::new();
        for item in parse_pem(&pem) {
            if let PemItem::Certificate(certificate) = item? {
                roots.push(certificate);
            }
        }
        #[allow(deprecated, reason = "the other provider, aws-lc, is slow to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(RootCerts::new_with_certs(&roots));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(TIMEOUT));
        let agent = config.build().into();
        Ok(Self { agent, server, token_path: account.join("token"), node_name })
    }

    /// Gives the node the label that the RuntimeClass selects, or takes it away.
    pub fn set_label(&self, can_run_pods: bool) -> Result<()> {
        let value = if can_run_pods { json!("true") } else { Value::Null };
        let patch = json!({ "metadata": { "labels": { "turnstile": value } } });
        let path = format!("/api/v1/nodes/{}", self.node_name);
        let node = self.request("PATCH", &path, Some(("merge-patch+json", &patch)));
        node.context("cannot change the node's label `turnstile`")?.context("the node is gone")?;
        Ok(())
    }

    /// Tells the end of Turnstile from that of this pod alone, as in an upgrade.
    pub fn is_removing_turnstile(&self) -> Result<bool> {
        for path in [NAMESPACE, DAEMON_SET] {
            let object = self.request("GET", path, None)?;
            if object.is_none_or(|object| object["metadata"]["deletionTimestamp"].is_string()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Copies the rights that a removal takes to a role that lasts as long as the namespace, which
    /// in turn outlasts its pods. The manifest's own role is deleted before they end.
    pub fn keep_rights_for_removal(&self) -> Result<()> {
        let namespace = self.request("GET", NAMESPACE, None)?.context("the namespace is gone")?;
        let uid = &namespace["metadata"]["uid"];
        let owner =
            json!({ "apiVersion": "v1", "kind": "Namespace", "name": "turnstile", "uid": uid });
        let role = json!({
            "kind": "ClusterRole",
            "rules": [
                { "apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"] },
                { "apiGroups": [""], "resources": ["events"], "verbs": ["create"] },
                { "apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"],
                  "resourceNames": ["turnstile"] },
                { "apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get"],
                  "resourceNames": ["turnstile-node"] },
            ],
        });
        let binding = json!({
            "kind": "ClusterRoleBinding",
            "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": REMOVAL_ROLE },
            "subjects": [{ "kind": "ServiceAccount", "name": "default", "namespace": "turnstile" }],
        });
        for (resource, mut object) in [("clusterroles", role), ("clusterrolebindings", binding)] {
            object["apiVersion"] = json!(format!("{RBAC}/v1"));
            object["metadata"] = json!({ "name": REMOVAL_ROLE, "ownerReferences": [owner] });
            let path =
                format!("/apis/{RBAC}/v1/{resource}/{REMOVAL_ROLE}?fieldManager=turnstile-node");
            let applied = self.request("PATCH", &path, Some(("apply-patch+yaml", &object)))?;
            applied.with_context(|| format!("the cluster has no {resource}"))?;
        }
        Ok(())
    }

    /// Logs a warning, and makes it an event of the node, since the pod's log goes with the pod.
    pub fn warn(&self, reason: &str, message: &str) {
        log::warn!("{message}");
        let name = &self.node_name;
        let event = json!({
            "metadata": { "generateName": "turnstile-node-" },
            // `kubectl describe node` looks for the name in place of the UID.
            "involvedObject": { "kind": "Node", "name": name, "uid": name },
            "source": { "component": "turnstile-node", "host": name },
            "type": "Warning",
            "reason": reason,
            "message": message,
        });
        let path = "/api/v1/namespaces/default/events";
        if let Err(error) = self.request("POST", path, Some(("json", &event))) {
            log::warn!("cannot report that as an event: {error:#}");
        }
    }

    /// Returns the object, or `None` if there is none. `body` has its media subtype first.
    fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Option<Value>> {
        let mut outcome = self.request_once(method, path, body);
        for _ in 1..MAX_ATTEMPTS {
            if outcome.is_ok() {
                break;
            }
            thread::sleep(RETRY_DELAY);
            outcome = self.request_once(method, path, body);
        }
        outcome.with_context(|| format!("{method} {}{path}", self.server))
    }

    fn request_once(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Option<Value>> {
        // The kubelet renews the token in its file.
        let token = fs::read_to_string(&self.token_path).context("the service account's token")?;
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.server))
            .header("Authorization", format!("Bearer {}", token.trim()));
        let mut response = match body {
            Some((subtype, body)) => {
                let request = request.header("Content-Type", format!("application/{subtype}"));
                self.agent.run(request.body(body.to_string())?)?
            }
            None => self.agent.run(request.body(())?)?,
        };
        let text = response.body_mut().read_to_string()?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => Ok(Some(serde_json::from_str(&text)?)),
            status => bail!("{status}: {}", text.trim()),
        }
    }
}
