# For `ray job submit --runtime-env deploy/runtime-env.yaml`, run from the repository's root.
# It ships raypar itself, so the cluster needs only its dependencies.
working_dir: deploy/jobs
py_modules: [raypar]
