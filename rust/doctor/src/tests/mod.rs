mod host;
mod plan;
mod transfers;
