//! Elastic IPs, on the Network Load Balancers of the AWS Load Balancer Controller.

use std::env;

use bytes::Bytes;
use http::{Request, Response};
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, EMPTY_STRING_SHA256, RequestSigner};
use reqsign_core::{Context, Signer};
use serde::Deserialize;
use tonic::Status;

use crate::contract::{Class, IDS, PinRule, Reservation};
use crate::parameters::identifier;
use crate::{Backend, cloud, marks, parameters};

const FIELDS: [&str; 2] = ["options.region", "options.subnet"];

pub struct Aws {
    context: Context,
    /// The signer caches credentials between calls.
    signer: Signer<Credential>,
}

impl Default for Aws {
    fn default() -> Self {
        let (context, any_region) = (cloud::context(), RequestSigner::new("ec2", ""));
        Self {
            signer: Signer::new(context.clone(), DefaultCredentialProvider::new(), any_region),
            context,
        }
    }
}

#[tonic::async_trait]
impl Backend for Aws {
    fn name(&self) -> &'static str {
        "aws.cozystack.io"
    }

    fn adopts(&self) -> bool {
        true
    }

    fn pin(&self, class: &Class) -> Result<PinRule, Status> {
        // A load balancer takes one Elastic IP for each of its subnets, and only if it is
        // internet-facing.
        let subnet = identifier(&parameters(class, &FIELDS)?, "subnet")?;
        Ok(PinRule {
            annotations: marks([
                ("service.beta.kubernetes.io/aws-load-balancer-eip-allocations", IDS),
                ("service.beta.kubernetes.io/aws-load-balancer-scheme", "internet-facing"),
                ("service.beta.kubernetes.io/aws-load-balancer-subnets", &subnet),
            ]),
            single_address: true,
            reports_hostname: true,
            ..PinRule::default()
        })
    }

    async fn reservations(&self, class: &Class) -> Result<Vec<(String, Reservation)>, Status> {
        let region = identifier(&parameters(class, &FIELDS)?, "region")?;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = ["AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL"]
            .iter()
            .find_map(|name| env::var(name).ok());
        let endpoint = endpoint.unwrap_or_else(|| format!("https://ec2.{region}.{domain}"));
        // DescribeAddresses is not paginated. All addresses are listed, because a request by IDs
        // fails entirely if one of them is gone.
        let url = format!(
            "{}/?Action=DescribeAddresses&Version=2016-11-15",
            endpoint.trim_end_matches('/')
        );
        let request = Request::get(url).header("x-amz-content-sha256", EMPTY_STRING_SHA256);
        let signer = self.signer.clone().with_request_signer(RequestSigner::new("ec2", &region));
        read(&cloud::get(&self.context, &signer, request).await?)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    addresses_set: Set,
}

#[derive(Deserialize)]
struct Set {
    #[serde(default)]
    item: Vec<ElasticIp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ElasticIp {
    #[serde(default)]
    public_ip: String,
    #[serde(default)]
    allocation_id: String,
    #[serde(default)]
    association_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Refusal {
    errors: Errors,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Errors {
    error: Vec<Fault>,
}

/// Only an error's code is kept, because its text differs each time and would rewrite the status.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Fault {
    code: String,
}

fn read(response: &Response<Bytes>) -> Result<Vec<(String, Reservation)>, Status> {
    let body = response.body().as_ref();
    if !response.status().is_success() {
        let faults = quick_xml::de::from_reader(body).map(|refusal: Refusal| refusal.errors.error);
        let code = faults.ok().and_then(|mut faults| faults.pop()).map(|fault| fault.code);
        let why = code.unwrap_or_else(|| response.status().to_string());
        return Err(Status::unavailable(format!("EC2 answers {why} to ec2:DescribeAddresses.")));
    }
    let described: Described = quick_xml::de::from_reader(body)
        .map_err(|error| Status::unavailable(format!("EC2's answer cannot be read: {error}")))?;
    let reservation = |ElasticIp { public_ip, allocation_id, association_id }| {
        (allocation_id, Reservation { address: public_ip, in_use: !association_id.is_empty() })
    };
    Ok(described.addresses_set.item.into_iter().map(reservation).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_list_says_that_an_address_is_gone() {
        let answer = |status, body: &str| {
            let response = Response::builder().status(status).body(body.to_owned().into());
            read(&response.unwrap()).map_err(|error| error.message().to_owned())
        };
        let refusal = |code| {
            format!("<Response><Errors><Error><Code>{code}</Code></Error></Errors></Response>")
        };
        for (status, code) in [(503, "RequestLimitExceeded"), (403, "UnauthorizedOperation")] {
            assert!(answer(status, &refusal(code)).unwrap_err().contains(code));
        }
        assert!(answer(502, "<html>").unwrap_err().contains("502"));
        assert!(answer(200, "<html>Sign in</html>").is_err());
        assert!(
            answer(200, "<R><addressesSet><item><publicIp>192.0.2.1</publicIp></item>").is_err()
        );
        assert_eq!(answer(200, "<R><addressesSet/></R>"), Ok(Vec::new()));
    }
}
