//! What only a caller of the library can do. The doctests and the command line's tests cover the rest.

use crate::*;

const TWO_RUNS: &str = "simulation = { box_mpc_h = 1.0, grid = 32, seeds = [0, 1], scale_factors = [0.02, 0.03] }";

fn is_refusal<T>(result: Result<T>, words: &str) -> bool {
    matches!(result, Err(error @ (Error::Input { .. } | Error::Setting { .. })) if error.to_string().contains(words))
}

#[test]
fn snapshots_in_memory_are_the_stored_ones_whatever_the_settings() {
    let table = "initial.spectrum={ file = 'data/axioncamb_m2.5e-22_matterpower_z0.dat', redshift = 0 }";
    let settings =
        [table, "simulation.precision='f64'", "store.fields=['velocity', 'density']", "store.mantissa_bits=9"];
    for setting in settings {
        let folder = tempfile::tempdir().unwrap();
        let pipeline = PipelineBuilder::from_toml(TWO_RUNS).set(setting).build().unwrap();
        pipeline.run(&folder).unwrap();
        let dataset = Dataset::open(&folder).unwrap();
        let stored = [0.02, 0.03].map(|time| dataset.snapshot("seed-0001", time).unwrap());
        let in_memory: Vec<_> = pipeline.simulate("seed-0001").unwrap().map(Result::unwrap).collect();
        assert_eq!(in_memory, stored, "{setting}");
        assert_ne!(stored[0], dataset.snapshot("seed-0000", 0.02).unwrap());
    }
}

#[test]
fn a_pipeline_can_be_stopped_and_can_run_from_an_async_caller_but_not_from_rayon() {
    let folder = tempfile::tempdir().unwrap();
    let pipeline = PipelineBuilder::from_toml(TWO_RUNS).build().unwrap();
    let stopped = RunOptions::default();
    stopped.monitor.stop();
    assert!(matches!(pipeline.run_with(&folder, &stopped), Err(Error::Stopped)));
    assert!(is_refusal(rayon::scope(|_| pipeline.run(&folder)), "rayon thread"));

    let options = RunOptions::default();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(async { pipeline.run_with(&folder, &options) }).unwrap().snapshots, 4);
    let stages: Vec<_> = options.monitor.stages().iter().map(|stage| (stage.name, stage.done())).collect();
    assert_eq!(stages, [("simulate", 2.0), ("store", 4.0)]);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let pipeline = PipelineBuilder::from_toml(TWO_RUNS).build().unwrap();
    assert!(is_refusal(PipelineBuilder::from_toml("[simulation]\ngird = 32").build(), "line 2"));
    assert!(is_refusal(pipeline.simulate("seed-7"), "seed-0000, seed-0001"));
    assert!(is_refusal(pipeline.run("s3://bucket/out"), "s3://"));
    assert!(is_refusal(Dataset::open("src"), "not a psistream folder"));
    assert!(is_refusal(JobShard::new(2, 2), "from 0"));
    let huge = PipelineBuilder::from_toml(TWO_RUNS).set("simulation.grid=4096").build().unwrap();
    assert!(is_refusal(huge.simulate("seed-0000"), "of memory"));

    let wave =
        |value, box_size, a| Snapshot::from_wave(vec![Complex::new(value, 0.0); 512], vec![0.0; 512], box_size, a);
    assert!(is_refusal(wave(f32::NAN, 1.0, 0.1), "NaN"));
    assert!(is_refusal(wave(1.0, 0.0, 0.1), "box_mpc_h"));
    assert!(is_refusal(wave(1.0, 1.0, 9.0), "1/(1 + z)"));
    for factor in [0, 3, 4] {
        assert!(is_refusal(wave(1.0, 1.0, 0.1).unwrap().downsample(factor, DownsampleMethod::Mean), "factor"));
    }
}

#[cfg(feature = "train")]
#[test]
fn a_prediction_in_memory_is_that_from_the_same_file_and_has_its_guards() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let builder = PipelineBuilder::from_toml(TWO_RUNS).set("simulation.seeds=[0, 1, 2, 3, 4]");
    builder.clone().set("train={ factor = 2, channels = 2, steps = 3 }").build().unwrap().run(&out).unwrap();
    let model = Model::load(&out, Device::Cpu).unwrap();
    let options = PredictOptions::default();
    let coarse_of = |builder: PipelineBuilder| {
        let fine = builder.build().unwrap().simulate("seed-0004").unwrap().last().unwrap().unwrap();
        fine.downsample(2, DownsampleMethod::Sample).unwrap()
    };

    let coarse = coarse_of(builder.clone());
    let file = folder.path().join("coarse.npz");
    coarse.save_npz(&file).unwrap();
    assert_eq!(model.predict(&coarse, &options).unwrap(), model.predict_path(&file, None, &options).unwrap());
    assert!(is_refusal(coarse.save_npz(&file), "already exists"));

    let heavier = coarse_of(builder.clone().set("cosmology.axion_mass_ev=3e-22"));
    assert!(is_refusal(model.predict(&heavier, &options), "axion_mass_ev is 3e-22"));
    assert!(model.predict(&heavier, &PredictOptions { extrapolate: true, ..options.clone() }).is_ok());
    assert!(is_refusal(model.predict(&coarse_of(builder.set("store.fields=['psi']")), &options), "no `potential`"));
}
