//! The shapes of well-known models' MoE layers.

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub name: &'static str,
    pub hidden: usize,
    /// Routed experts. Shared ones take no part in dispatch.
    pub experts: usize,
    pub topk: usize,
}

pub const DEEPSEEK_V3: Model = Model::new("deepseek-v3", 7168, 256, 8);
pub const GRANITE_1B: Model = Model::new("granite-1b", 1024, 32, 8);

pub const MODELS: [Model; 16] = [
    DEEPSEEK_V3,
    Model::new("deepseek-v4-flash", 4096, 256, 6),
    Model::new("glm-4.5", 5120, 160, 8),
    Model::new("glm-4.5-air", 4096, 128, 8),
    Model::new("gpt-oss-20b", 2880, 32, 4),
    Model::new("gpt-oss-120b", 2880, 128, 4),
    GRANITE_1B,
    Model::new("granite-3b", 1536, 40, 8),
    Model::new("kimi-k2", 7168, 384, 8),
    Model::new("llama-4-maverick", 5120, 128, 1),
    Model::new("llama-4-scout", 5120, 16, 1),
    Model::new("mixtral-8x7b", 4096, 8, 2),
    Model::new("olmoe-1b-7b", 2048, 64, 8),
    Model::new("qwen3-30b", 2048, 128, 8),
    Model::new("qwen3-235b", 4096, 128, 8),
    Model::new("qwen3-next-80b", 2048, 512, 10),
];

impl Model {
    const fn new(name: &'static str, hidden: usize, experts: usize, topk: usize) -> Self {
        Self { name, hidden, experts, topk }
    }

    pub fn named(name: &str) -> Option<Self> {
        MODELS.into_iter().find(|model| model.name.eq_ignore_ascii_case(name))
    }
}
