# A GitLab CI pipeline for a nightly schedule: four 910B servers share the suite, then one job publishes it.
# The runners have CANN, torch_npu and this tool installed. Set MC2_DB_URL as a masked variable.

stages: [run, publish]

run:
  stage: run
  tags: [ascend-910b]
  parallel:
    matrix:
      - GROUP: [0, 1, 2, 3]
  script:
    - source /usr/local/Ascend/ascend-toolkit/set_env.sh
    - mc2-test plan suites/nightly.toml --soc 910B --groups 4 --run $GROUP --device npu --out tonight
  artifacts:
    when: always
    paths: [tonight/runs]

publish:
  stage: publish
  when: always
  cache:
    key: last-night
    paths: [yesterday]
    when: always
  script:
    # On the first night there is no baseline.
    - if [ -d yesterday ]; then BASELINE="--baseline yesterday/runs/2*"; fi
    - mc2-test report tonight/runs/2* $BASELINE --html nightly.html --junit nightly.xml
    - rm -rf yesterday && cp -r tonight yesterday
    - mc2-test upload tonight/runs/2*
    - mc2-test history
  artifacts:
    when: always
    paths: [nightly.html]
    reports:
      junit: nightly.xml
