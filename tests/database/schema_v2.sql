BEGIN TRANSACTION;
CREATE TABLE mc2_results (
	run INTEGER NOT NULL,
	position INTEGER NOT NULL,
	op TEXT NOT NULL,
	workbook TEXT NOT NULL,
	sheet TEXT NOT NULL,
	case_name TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	scene TEXT NOT NULL,
	purpose TEXT NOT NULL,
	device TEXT NOT NULL,
	case_number INTEGER NOT NULL,
	world_size INTEGER NOT NULL,
	attempt INTEGER NOT NULL,
	status TEXT NOT NULL,
	fault TEXT,
	message TEXT NOT NULL,
	repro TEXT NOT NULL,
	seconds DOUBLE NOT NULL,
	fused_us DOUBLE,
	fused_low_us DOUBLE,
	fused_high_us DOUBLE,
	cascade_us DOUBLE,
	worst_units DOUBLE,
	shape TEXT,
	PRIMARY KEY (run, position),
	FOREIGN KEY(run) REFERENCES mc2_runs (number)
);
INSERT INTO "mc2_results" VALUES(1,0,'aclnnMatmulAllReduce','excel/aclnnMatmulAllReduce.xlsx','Sheet1','case_1','row1','npu','performance','npu',1,2,1,'PASS',NULL,'','mc2-test --xlsx excel/aclnnMatmulAllReduce.xlsx --cases 1',0.0,100.0,98.0,102.0,150.0,1.5,'m=64 k=1024 n=512 fp16');
INSERT INTO "mc2_results" VALUES(2,0,'aclnnMatmulAllReduce','excel/aclnnMatmulAllReduce.xlsx','Sheet1','case_1','row1','npu','precision','npu',1,2,1,'FAIL','bias','','mc2-test --xlsx excel/aclnnMatmulAllReduce.xlsx --cases 1',0.0,NULL,NULL,NULL,NULL,NULL,'m=64 k=1024 n=512 fp16');
CREATE TABLE mc2_runs (
	number INTEGER NOT NULL,
	id VARCHAR(100) NOT NULL,
	host TEXT NOT NULL,
	started_utc DATETIME NOT NULL,
	chip TEXT,
	checks TEXT,
	versions JSON NOT NULL,
	attempts INTEGER NOT NULL,
	PRIMARY KEY (number),
	UNIQUE (id)
);
INSERT INTO "mc2_runs" VALUES(1,'first','','2026-03-01 02:00:00.000000',NULL,'','{}',1);
INSERT INTO "mc2_runs" VALUES(2,'second','','2026-03-02 02:00:00.000000',NULL,'','{}',1);
CREATE TABLE mc2_schema (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "mc2_schema" VALUES(2);
COMMIT;
