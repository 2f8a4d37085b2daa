//! Burn's side of `tests/store/test_real_burn.py`, which has the same layers and inputs.
//!
//! For each argument NAME, this prints the outputs from the file `burnjax_NAME`. It also saves
//! other weights as `burn_NAME`, and prints the outputs from that file.

use std::{collections::BTreeMap, env, error::Error, path::Path};

use burn::module::{ModuleMapper, Param};
use burn::nn::{conv::*, gru::*, transformer::*, *};
use burn::prelude::*;
use burn::store::{BurnpackStore, FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use burn::tensor::{DType, Distribution};

#[derive(Module, Debug)]
struct Layers {
    linear: Linear,
    linear_col: Linear,
    conv1d: Conv1d,
    conv2d: Conv2d,
    conv3d: Conv3d,
    conv_transpose2d: ConvTranspose2d,
    batch_norm: BatchNorm,
    layer_norm: LayerNorm,
    rms_norm: RmsNorm,
    group_norm: GroupNorm,
    instance_norm: InstanceNorm,
    embedding: Embedding,
    lstm: Lstm,
    bi_lstm: BiLstm,
    gru: Gru,
    encoder: TransformerEncoder,
    pre_norm_encoder: TransformerEncoder,
    decoder: TransformerDecoder,
}

impl Layers {
    fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(4, 6, 2, 2);
        Self {
            linear: LinearConfig::new(4, 4).init(device),
            linear_col: LinearConfig::new(4, 4).with_layout(LinearLayout::Col).init(device),
            conv1d: Conv1dConfig::new(3, 2, 2).with_dilation(2).init(device),
            conv2d: Conv2dConfig::new([4, 6], [3, 2]).with_groups(2).init(device),
            conv3d: Conv3dConfig::new([2, 3], [2, 1, 2]).init(device),
            conv_transpose2d: ConvTranspose2dConfig::new([4, 4], [2, 3])
                .with_stride([2, 2])
                .init(device),
            batch_norm: BatchNormConfig::new(4).init(device),
            layer_norm: LayerNormConfig::new(4).init(device),
            rms_norm: RmsNormConfig::new(4).init(device),
            group_norm: GroupNormConfig::new(2, 4).init(device),
            instance_norm: InstanceNormConfig::new(4).init(device),
            embedding: EmbeddingConfig::new(5, 3).init(device),
            lstm: LstmConfig::new(4, 4, true).init(device),
            bi_lstm: BiLstmConfig::new(4, 3, true).init(device),
            gru: GruConfig::new(4, 4, true).init(device),
            encoder: encoder.init(device),
            pre_norm_encoder: encoder.with_norm_first(true).init(device),
            decoder: TransformerDecoderConfig::new(4, 6, 2, 2).init(device),
        }
    }

    fn outputs(&self, device: &Device) -> BTreeMap<&'static str, Vec<f32>> {
        let (x, images) = (|| wave([2, 3, 4], device), || wave([2, 4, 3, 5], device));
        let encoded = || TransformerEncoderInput::new(x());
        let decoded = TransformerDecoderInput::new(x(), wave([2, 5, 4], device));
        BTreeMap::from([
            ("linear", flat(self.linear.forward(x()))),
            ("linear_col", flat(self.linear_col.forward(x()))),
            ("conv1d", flat(self.conv1d.forward(x()))),
            ("conv2d", flat(self.conv2d.forward(images()))),
            ("conv3d", flat(self.conv3d.forward(wave([1, 2, 3, 2, 4], device)))),
            ("conv_transpose2d", flat(self.conv_transpose2d.forward(images()))),
            ("batch_norm", flat(self.batch_norm.forward(images()))),
            ("layer_norm", flat(self.layer_norm.forward(x()))),
            ("rms_norm", flat(self.rms_norm.forward(x()))),
            ("group_norm", flat(self.group_norm.forward(images()))),
            ("instance_norm", flat(self.instance_norm.forward(images()))),
            ("embedding", flat(self.embedding.forward(Tensor::from_ints([[4, 0, 2]], device)))),
            ("lstm", flat(self.lstm.forward(x(), None).0)),
            ("bi_lstm", flat(self.bi_lstm.forward(x(), None).0)),
            ("gru", flat(self.gru.forward(x(), None))),
            ("encoder", flat(self.encoder.forward(encoded()))),
            ("pre_norm_encoder", flat(self.pre_norm_encoder.forward(encoded()))),
            ("decoder", flat(self.decoder.forward(decoded))),
        ])
    }
}

fn wave<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    let values = (0..shape.iter().product()).map(|at: usize| (0.7 * at as f64).sin() as f32);
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

/// Moves each weight off its initial value, so that a norm's ones and zeros cannot hide a fault.
struct Noise;

impl ModuleMapper for Noise {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|x| x.random_like(Distribution::Uniform(-0.5, 0.5)) + x)
    }
}

fn load(path: &Path, device: &Device) -> Result<Layers, Box<dyn Error>> {
    let (mut layers, cast) = (Layers::new(device), FloatCastAdapter::to(DType::F32));
    let result = if path.extension() == Some("bpk".as_ref()) {
        layers.load_from(&mut BurnpackStore::from_file(path).with_from_adapter(cast))?
    } else {
        layers.load_from(&mut SafetensorsStore::from_file(path).with_from_adapter(cast))?
    };
    assert!(result.unused.is_empty() && result.missing.is_empty(), "{result}");
    Ok(layers)
}

fn save(layers: &Layers, path: &Path, dtype: DType) -> Result<(), Box<dyn Error>> {
    let cast = FloatCastAdapter::to(dtype);
    if path.extension() == Some("bpk".as_ref()) {
        layers.save_into(&mut BurnpackStore::from_file(path).with_to_adapter(cast))?;
    } else {
        layers.save_into(&mut SafetensorsStore::from_file(path).with_to_adapter(cast))?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (device, mut outputs) = (Device::flex(), BTreeMap::new());
    device.seed(0);
    for name in env::args().skip(1) {
        let (theirs, ours) = (format!("burnjax_{name}"), format!("burn_{name}"));
        let dtype = if name.starts_with("half") { DType::F16 } else { DType::F32 };
        save(&Layers::new(&device).map(&mut Noise), ours.as_ref(), dtype)?;
        for file in [theirs, ours] {
            outputs.insert(file.clone(), load(file.as_ref(), &device)?.outputs(&device));
        }
    }
    println!("{}", serde_json::to_string(&outputs)?);
    Ok(())
}
