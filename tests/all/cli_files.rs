//! Files as people have them: wide types, archives, shards and odd names.
#![cfg(feature = "cli")]

use std::io::Write;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::cli::Folder;

const RUN: &str = "--output y.safetensors --eps 0 --device";
const STEPS: [f32; 6] = [-1.463_85, -0.878_31, -0.292_77, 0.292_77, 0.878_31, 1.463_85];

impl Folder {
    fn write(&self, name: &str, bytes: &[u8]) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn doubles(&self, name: &str, shape: &str, values: &[f64]) {
        self.npy(name, "<f8", false, shape, bytemuck::cast_slice(values));
    }
}

fn checkpoint(names: &[&str]) -> Vec<u8> {
    let view = |name| {
        (name, TensorView::new(Dtype::F32, vec![2], bytemuck::cast_slice(&[2f32, 3.0])).unwrap())
    };
    safetensors::serialize(names.iter().map(view), None).unwrap()
}

#[test]
fn wide_inputs_keep_their_spread() {
    let folder = Folder::new();
    for start in [1_700_000_000, -1_700_000_000_000_000_001, i64::MAX - 50] {
        let values: Vec<i64> = (0..6).map(|step| start + 10 * step).collect();
        folder.npy("wide.npy", "<i8", false, "1, 6", bytemuck::cast_slice(&values));
        for device in ["cpu", "gpu"] {
            folder.succeed(&format!("run layer --input wide.npy {RUN} {device}"));
            folder.assert_holds("output", &STEPS);
            folder.assert_holds("mean", &[start as f32]);
        }
    }
}

#[test]
fn wide_inputs_give_right_statistics_with_padding_and_with_a_given_mean() {
    let folder = Folder::new();
    folder.doubles(
        "wide.npy",
        "1, 3, 2",
        &[1e9 + 1.0, -5e8, 1e9 + 3.0, -5e8 - 0.02, 1e300, f64::NAN],
    );
    folder.npy("two.npy", "|u1", false, "1", &[2]);
    folder.doubles("mean.npy", "2", &[1e9 + 0.5, -5e8 - 0.01]);
    folder.doubles("var.npy", "2", &[1.0, 1.0]);
    let run =
        "run batch --input wide.npy --layout nhwc --lengths two.npy --mean mean.npy --var var.npy";
    folder.succeed(&format!("{run} {RUN} cpu"));
    folder.assert_holds("output", &[0.5, 0.01, 2.5, -0.01, 0.0, 0.0]);
    folder.succeed(&format!("{run} --training --momentum 0.5 {RUN} cpu"));
    folder.assert_holds("output", &[-1.0, 1.0, 1.0, -1.0, 0.0, 0.0]);
    folder.assert_holds("running_mean", &[1e9, -5e8]);
    folder.assert_holds("running_var", &[1.5, 0.5001]);
}

#[test]
fn wide_inputs_whose_squares_overflow_f32_are_right() {
    let folder = Folder::new();
    folder.doubles("wide.npy", "4, 1", &[0.0, 1e19, 2e19, 7e19]);
    folder.doubles("dy.npy", "4, 1", &[1e19, 0.0, 1e19, 1e19]);
    folder.doubles("one.npy", "1", &[1.0]);
    folder.succeed(&format!("run batch --training --input wide.npy --grad-output dy.npy --mean one.npy --var one.npy {RUN} cpu"));
    folder.assert_holds("output", &[-0.928_477, -0.557_086, -0.185_695, 1.671_258]);
    folder.assert_holds("grad_input", &[0.140_872, -0.249_728, 0.102_453, 0.006_403]);
    folder.assert_holds("running_mean", &[2.5e18]);
    folder.assert_holds("running_var", &[9.666_667e37]);
}

#[test]
fn a_wide_mean_is_not_rounded_for_a_16_bit_input() {
    let folder = Folder::new();
    folder.npy("half.npy", "<f2", false, "1, 1", &gpunorm::f16::from_f32(1000.0).to_le_bytes());
    folder.doubles("mean.npy", "1", &[1000.00002]);
    folder.doubles("var.npy", "1", &[4e-10]);
    folder
        .succeed("run batch --input half.npy --mean mean.npy --var var.npy --eps 0 --output y.npy");
    assert!(folder.read("y.npy").ends_with(&gpunorm::f16::NEG_ONE.to_le_bytes()));
}

#[test]
fn values_past_f32_and_lost_running_statistics_are_refused() {
    let folder = Folder::new();
    folder.doubles("huge.npy", "1, 2", &[1e39, 2e39]);
    folder.doubles("tiny.npy", "2", &[1.0, 9e-46]);
    folder.doubles("ones.npy", "2", &[1.0, 1.0]);
    for (words, cause) in [
        ("rms --input huge.npy", "--input holds 1e39, which is past the range"),
        ("batch --input x.npy --mean ones.npy --var tiny.npy --eps 0", "--var holds 9e-46"),
        ("instance --input x.npy --scale huge.npy", "--scale holds 1e39"),
        ("batch --training --input x.npy --mean ones.npy --var ones.npy", "running statistics"),
    ] {
        let said = folder.refuse(&format!("run {words} --output y.npy"));
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn no_checkpoint_is_replaced_even_if_the_run_does_not_read_it() {
    let folder = Folder::new();
    let header = br#"{"a":{"dtype":"Q3","shape":[],"data_offsets":[0,0]},"b":{}}"#;
    let unknown_type = [&(header.len() as u64).to_le_bytes()[..], header].concat();
    for contents in [checkpoint(&["a", "b"]), checkpoint(&["output", "mean"]), unknown_type] {
        folder.write("shard.safetensors", &contents);
        assert!(
            folder
                .refuse("run instance --input x.npy --output shard.safetensors")
                .contains("would be lost")
        );
        assert_eq!(folder.read("shard.safetensors"), contents);
    }
    folder.write("last.safetensors", &checkpoint(&["head"]));
    folder.write("model.safetensors.index.json", br#"{"weight_map":{"head":"last.safetensors"}}"#);
    folder.write("two.npy", &folder.read("x.npy").repeat(2));
    folder.npy("dictionary.npy", "|O", false, "", b"pickle");
    for name in ["last.safetensors", "two.npy", "dictionary.npy"] {
        assert!(
            folder
                .refuse(&format!("run instance --input x.npy --output {name}"))
                .contains("would be lost")
        );
    }
}

#[test]
fn tensors_come_from_archives_shards_and_oddly_named_folders() {
    let folder = Folder::new();
    folder.npy("w.npy", "<f4", false, "2", bytemuck::cast_slice(&[2f32, 3.0]));
    for (name, method) in [
        ("stored.npz", zip::CompressionMethod::Stored),
        ("small.npz", zip::CompressionMethod::Deflated),
    ] {
        let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        for entry in ["x.npy", "w.npy"] {
            archive
                .start_file(
                    entry,
                    zip::write::SimpleFileOptions::default().compression_method(method),
                )
                .unwrap();
            archive.write_all(&folder.read(entry)).unwrap();
        }
        folder.write(name, &archive.finish().unwrap().into_inner());
    }
    folder.write("model/part-2.safetensors", &checkpoint(&["norm:0", "b"]));
    folder.write(
        "model/model.safetensors.index.json",
        br#"{"metadata":{},"weight_map":{"a":"part-1.safetensors","norm:0":"part-2.safetensors"}}"#,
    );
    let mut scales =
        vec!["stored.npz:w", "small.npz:w", "model/model.safetensors.index.json:norm:0"];
    if cfg!(unix) {
        folder.write("old.safetensors:v1/w.npy", &folder.read("w.npy"));
        folder.write("old.safetensors:v1/m.safetensors", &checkpoint(&["a", "b"]));
        scales.extend(["old.safetensors:v1/w.npy", "old.safetensors:v1/m.safetensors:b"]);
    }
    for scale in scales {
        folder.succeed(&format!("run instance --input small.npz:x --scale {scale} {RUN} cpu"));
        folder.assert_holds("output", &[-2.0, 2.0, -3.0, 3.0]);
    }
    for (input, cause) in [
        ("small.npz", "name a tensor"),
        ("model/model.safetensors.index.json:a", "its shard part-1"),
    ] {
        let said = folder.refuse(&format!("run instance --input {input} --output y.npy"));
        assert!(said.contains(cause), "{said}");
    }
}

#[cfg(unix)]
#[test]
fn a_named_pipe_is_refused() {
    let folder = Folder::new();
    assert!(
        std::process::Command::new("mkfifo")
            .arg(folder.0.path().join("pipe.npy"))
            .status()
            .unwrap()
            .success()
    );
    assert!(
        folder
            .refuse("run instance --input pipe.npy --output y.npy")
            .contains("not a regular file")
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_killed_run_leaves_no_draft() {
    let folder = Folder::new();
    folder.npy("x.npy", "<f4", false, "4096, 4096", &vec![0; 64 << 20]);
    let mut child =
        folder.command("run layer --input x.npy --output y.safetensors").spawn().unwrap();
    let (open_files, path) =
        (format!("/proc/{}/fd", child.id()), folder.0.path().canonicalize().unwrap());
    let is_draft = |file: std::fs::DirEntry| {
        let is_here = std::fs::read_link(file.path())
            .is_ok_and(|target| target.starts_with(&path) && !target.ends_with("x.npy"));
        is_here && file.path().metadata().is_ok_and(|draft| draft.len() > 0)
    };
    while !std::fs::read_dir(&open_files).into_iter().flatten().flatten().any(is_draft) {
        assert!(child.try_wait().unwrap().is_none(), "it ended before a draft was seen");
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let names: Vec<_> =
        std::fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(names.iter().all(|name| name == "x.npy" || name == "y.safetensors"), "{names:?}");
}
