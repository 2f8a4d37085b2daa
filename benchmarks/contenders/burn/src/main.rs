//! Takes a training step of the MNIST network for each line of input, and prints its loss.
//!
//! The arguments are the backend, the dropout, the learning rate and the weight decay. The weights
//! and the batch are in `model.bpk`, `images` and `labels`.

use std::{env, error::Error, fs, io};

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::gelu;

#[derive(Module, Debug)]
struct Block {
    conv: Conv2d,
    norm: BatchNorm,
}

#[derive(Module, Debug)]
struct Network {
    blocks: Vec<Block>,
    dropout: Dropout,
    fc1: Linear,
    fc2: Linear,
}

impl Network {
    fn new(dropout: f64, device: &Device) -> Self {
        let block = |channels: [usize; 2]| Block {
            conv: Conv2dConfig::new(channels, [3, 3]).init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        };
        Self {
            blocks: [[1, 8], [8, 16], [16, 24]].map(block).into(),
            dropout: DropoutConfig::new(dropout).init(),
            fc1: LinearConfig::new(24 * 22 * 22, 32).with_bias(false).init(device),
            fc2: LinearConfig::new(32, 10).with_bias(false).init(device),
        }
    }

    fn forward(&self, mut x: Tensor<4>) -> Tensor<2> {
        for block in &self.blocks {
            x = gelu(block.norm.forward(block.conv.forward(x)));
        }
        let features: Tensor<2> = self.dropout.forward(x.flatten(1, 3));
        self.fc2.forward(gelu(self.fc1.forward(features)))
    }
}

fn numbers<T: std::str::FromStr>(file: &str) -> Result<Vec<T>, Box<dyn Error>>
where
    T::Err: Error + 'static,
{
    Ok(fs::read_to_string(file)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().collect();
    #[allow(deprecated)]
    let device = if args[1] == "flex" { Device::flex() } else { Device::ndarray() }.autodiff();
    let mut model = Network::new(args[2].parse()?, &device).try_load_file("model.bpk")?;
    let learning_rate: f64 = args[3].parse()?;
    let adamw = AdamWConfig::new().with_weight_decay(args[4].parse()?).with_epsilon(1e-8);
    let (mut optimizer, criterion) = (adamw.init(), CrossEntropyLossConfig::new().init(&device));

    let (pixels, labels) = (numbers::<f32>("images")?, numbers::<i32>("labels")?);
    let batch = labels.len();
    let images = Tensor::<4>::from_data(TensorData::new(pixels, [batch, 1, 28, 28]), &device);
    let labels = Tensor::<1, Int>::from_data(TensorData::new(labels, [batch]), &device);
    for _ in io::stdin().lines() {
        let loss = criterion.forward(model.forward(images.clone()), labels.clone());
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(learning_rate, model, grads);
        println!("{}", loss.into_scalar::<f32>());
    }
    Ok(())
}
